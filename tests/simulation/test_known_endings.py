"""Userdata that reboots, powers off or runs again. The judge checks the invariants; each test, what the manual says."""

import pytest

from . import userdata
from .faults import USERDATA_END
from .life import Life, fault
from .setup import Step
from .userdata import THE_LINE, Userdata

SUCCESS = ["hook success", "stack success"]
FAILURE = ["stack failure", "hook failure"]
WORK = Step("work", 1)
SERVE = Step("serve", 1)
pytestmark = pytest.mark.parametrize("seed", range(2))


def script(ending, **given):
    return Userdata((THE_LINE,), rest=2, ending=ending, **given)


def reason_code(life):
    return life.world.judge.runs["launch"].record.reason.code


def test_after_a_reboot_that_ends_a_script_the_next_boot_succeeds(seed):
    life = Life(seed, steps=[WORK], userdata=script(userdata.REBOOTS))
    assert life.ran == ["cloud-init", "cloud-init", "work"]
    assert sorted(life.heard) == SUCCESS


def test_a_reboot_does_not_hide_a_scripts_failure(seed):
    life = Life(seed, userdata=script(userdata.REBOOTS_AND_FAILS))
    assert life.heard == FAILURE


@pytest.mark.parametrize("ending", [userdata.POWERS_OFF, userdata.ASKS_FOR_POWER_OFF])
def test_a_power_off_in_a_group_is_a_failure(seed, ending):
    life = Life(seed, userdata=script(ending))
    assert life.heard == FAILURE
    assert reason_code(life) == "powered_off"


@pytest.mark.parametrize(
    ("ending", "news"), [(userdata.POWERS_OFF, "stack success"), (userdata.POWERS_OFF_AND_FAILS, "stack failure")]
)
def test_outside_a_group_the_exit_code_decides(seed, ending, news):
    life = Life(seed, has_group=False, userdata=script(ending))
    assert life.heard == [news]
    assert life.world.ending == "the userdata powered it off"


def test_a_power_off_waits_for_a_stack_whose_tags_are_late(seed):
    life = Life(seed, has_group=False, tag_lag=15, userdata=script(userdata.POWERS_OFF_AND_FAILS))
    assert life.heard == ["stack failure"]


def test_the_guard_tells_of_a_runner_that_dies_during_a_power_off(seed):
    kill = fault("kill the runner", 25, phase=USERDATA_END)
    life = Life(seed, kill, steps=[Step("slow", 60)], userdata=script(userdata.ASKS_FOR_POWER_OFF))
    assert life.heard == FAILURE
    assert reason_code(life) == "runner_died"


@pytest.mark.parametrize(
    ("ending", "news", "ran"),
    [
        (userdata.ENDS_WELL, SUCCESS, ["serve"]),
        (userdata.REBOOTS, SUCCESS, ["cloud-init", "serve"]),
        (userdata.FAILS, FAILURE, []),
        (userdata.POWERS_OFF, FAILURE, []),
    ],
)
def test_userdata_that_runs_again_is_judged_on_the_way_out_of_the_pool(seed, ending, news, ran):
    again = Userdata((THE_LINE,), rest=9, runs_at_every_boot=True, ending_after_pool=ending)
    life = Life(seed, on_service=[SERVE], pool="Stopped", starts_in_pool=True, userdata=again)
    assert life.heard == ["hook success", *news]
    assert life.ran == ["cloud-init", "cloud-init", *ran]


def test_a_pool_that_stops_the_instance_during_its_userdata_does_not_fail_it(seed):
    slow = Userdata((THE_LINE,), rest=35, runs_at_every_boot=True)
    life = Life(seed, hooks=[], pool="Stopped", starts_in_pool=True, userdata=slow)
    assert life.ran == ["cloud-init", "cloud-init"]
    assert life.heard == ["stack success"]
