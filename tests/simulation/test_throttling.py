"""A launch that throttles itself, on the model's clock."""

import pytest

from . import crowd
from .setup import Step
from .test_known_lives import SUCCESS, Life, fault


def calls_to_group(life):
    return [at for at, service in life.world.calls if service == "autoscaling"]


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("begins", [0, 5], ids=["from the start", "once the hooks are known"])
def test_a_throttled_minute_has_few_calls_from_runner_and_guard_together(seed, begins):
    life = Life(seed, fault("autoscaling throttles", begins, 200), fault("kill the runner", 30), steps=[Step("a", 9)])
    times = calls_to_group(life)
    calls_in_each_minute = [sum(first <= at < first + 60 for at in times) for first in times]
    assert 5 < max(calls_in_each_minute) <= 15
    assert sorted(life.heard) == SUCCESS


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("timeout", "most"), [(30, 100), (300, 6), (3600, 0)])
def test_a_long_step_has_as_few_heartbeats_as_keep_the_hook_open(seed, timeout, most):
    life = Life(seed, fault("IMDS is down", 300, 1), steps=[Step("slow", 600)], hook_timeout=timeout)
    assert life.heard == SUCCESS
    assert not life.has_timed_out
    assert len(calls_to_group(life)) <= 3 + most


@pytest.mark.parametrize("seed", range(4))
def test_a_reboot_has_the_whole_of_the_hooks_timeout(seed):
    life = Life(seed, fault("reboot", 40), steps=[Step("slow", 50, repeatable=True)])
    [down] = [at for at, words in life.world.timeline if words == ("shutting down",)]
    assert [at for at in calls_to_group(life) if down <= at < down + 3]


@pytest.mark.parametrize("seed", range(4))
def test_the_heartbeat_before_a_reboot_outlasts_a_moment_of_throttling(seed):
    faults = fault("autoscaling throttles", 39.9, 1), fault("reboot", 40)
    life = Life(seed, *faults, steps=[Step("slow", 50, repeatable=True)])
    [(_, _, throttled_until), *_] = life.world.faults.spans
    assert [at for at in calls_to_group(life) if throttled_until < at < throttled_until + 3]


@pytest.mark.parametrize("seed", range(15))
@pytest.mark.parametrize("begins", [0, 20])
def test_a_short_hook_outlasts_throttling_of_half_its_time(seed, begins):
    throttling = fault("autoscaling throttles", begins * (1 + seed / 15), 14)
    life = Life(seed, throttling, steps=[Step("slow", 70)], hook_timeout=30)
    assert life.heard == SUCCESS
    assert not life.has_timed_out


@pytest.mark.parametrize("seed", range(15))
def test_a_short_hook_is_kept_open_while_its_answer_waits_behind_a_stack_that_hangs(seed):
    faults = fault("autoscaling throttles", 39 + seed, 11), fault("cloudformation hangs", 0, 200)
    assert not Life(seed, *faults, steps=[Step("slow", 39.5 + seed)], hook_timeout=30).has_timed_out


@pytest.mark.parametrize("names_hook", [False, True])
def test_a_crowd_is_answered_at_nearly_the_rate_of_the_limit(names_hook):
    outcome = crowd.launch(60, rate=1, hook_timeout=300, names_hook=names_hook)
    assert outcome.calls["refused"] > 60
    assert outcome.lost == 0, outcome
    assert outcome.last < (2.2 if names_hook else 2.8) * outcome.least, outcome


def test_a_hook_that_is_too_short_for_the_crowd_loses_instances():
    assert crowd.launch(40, rate=0.2, hook_timeout=100).lost > 10


def test_parameters_come_in_the_end_however_long_the_line():
    outcome = crowd.read_parameters(100, rate=0.2)
    assert outcome.lost == 0
    assert outcome.calls["admitted"] == 100
    assert 400 < outcome.least < outcome.last < 1.5 * outcome.least
