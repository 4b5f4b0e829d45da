"""Each way of calling `run`. The judge checks the invariants; each test, what the manual says."""

import pytest

from . import userdata
from .life import Life, fault
from .setup import Step
from .userdata import DETACHED_RUN, LINE_WITH_CONFIG, PLAIN_RUN, THE_LINE, Userdata

SUCCESS = ["hook success", "stack success"]
FAILURE = ["stack failure", "hook failure"]
WORK = Step("work", 1)
BREAK = Step("break", 1, fails=True)
pytestmark = pytest.mark.parametrize("seed", range(2))


def reason_code(life):
    return life.world.judge.runs["launch"].record.reason.code


@pytest.mark.parametrize("ending", [userdata.ENDS_WELL, userdata.ASKS_FOR_REBOOT])
@pytest.mark.parametrize("given", [{"calls": (THE_LINE,)}, {"calls": (), "image_flag_after": 0}], ids=["line", "image"])
def test_the_steps_and_the_success_come_after_cloud_init(seed, given, ending):
    life = Life(seed, steps=[WORK], userdata=Userdata(rest=9, ending=ending, **given))
    assert life.ran[-2:] == ["cloud-init", "work"]
    assert sorted(life.heard) == SUCCESS


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        (userdata.FAILS, "cloud_init_failed"),
        (userdata.IS_CUT_OFF, "cloud_init_failed"),
        (userdata.HANGS, "deadline_exceeded"),
    ],
)
def test_userdata_that_does_not_end_well_fails_the_launch(seed, ending, code):
    life = Life(seed, steps=[WORK], deadline=200, userdata=Userdata((THE_LINE,), rest=9, ending=ending))
    assert life.heard == FAILURE
    assert reason_code(life) == code


def test_a_run_that_follows_a_detached_one_repeats_nothing(seed):
    life = Life(seed, steps=[WORK], userdata=Userdata((DETACHED_RUN, PLAIN_RUN)))
    assert life.ran == ["work"]
    assert sorted(life.heard) == SUCCESS


def test_a_second_line_gives_the_launch_its_flags(seed):
    life = Life(seed, userdata=Userdata((LINE_WITH_CONFIG, userdata.LINE_WITH_FLAG), rest=2))
    assert sorted(life.heard) == ["handle success", *SUCCESS]


@pytest.mark.parametrize("second", [PLAIN_RUN, userdata.LINE_WITH_OTHER_CONFIG], ids=["plain run", "other config"])
@pytest.mark.parametrize("writes_to_console", [False, True])
def test_a_second_call_that_would_never_run_fails_the_launch(seed, second, writes_to_console):
    life = Life(seed, userdata=Userdata((LINE_WITH_CONFIG, second), writes_to_console=writes_to_console))
    assert life.heard == FAILURE
    assert reason_code(life) == "bad_usage"


def test_a_person_only_follows_a_launch_that_awaits_cloud_init(seed):
    life = Life(seed, visit_after=3, userdata=Userdata((THE_LINE,), rest=35))
    assert sorted(life.heard) == SUCCESS


def test_the_userdatas_own_run_takes_over_from_an_images_launch(seed):
    life = Life(seed, steps=[WORK], userdata=Userdata(ending=userdata.FAILS, image_flag_after=0))
    assert life.ran == ["cloud-init", "work"]
    assert sorted(life.heard) == SUCCESS


def test_a_second_run_tells_a_stack_that_was_given_up_on(seed):
    life = Life(seed, fault("cloudformation denies", 0, 4000), acts=["send again"])
    assert ("run", "tells the", "stack", "success") in [words for _, words in life.world.timeline]


@pytest.mark.parametrize("on_failure", ["unhealthy", "poweroff"])
def test_a_run_by_hand_that_fails_removes_nothing(seed, on_failure):
    life = Life(seed, steps=[BREAK], on_failure=on_failure, hooks=[], userdata=Userdata(calls=()), acts=["run by hand"])
    assert life.ran == ["break"]
    assert life.sent == []
