"""A health check in a group of several, over more time than the search gives a life."""

import pytest

from .group import LAUNCH
from .life import Life
from .peers import NO_CAPACITY, OWN_ID, SHARED_OUTAGE

SICK = {"health": {"every": 30, "failures": 3, "deadline": 200}, "acts": ["sicken"]}
HOUR = 3600
pytestmark = pytest.mark.parametrize("seed", range(2))


def marks_in_trouble(life):
    events = [event for _, event in life.world.timeline]
    if ("the group's trouble is over",) in events:
        events = events[: events.index(("the group's trouble is over",))]
    return [event for event in events if event[-1] in ("marks itself", "Unhealthy")]


@pytest.mark.parametrize("hooks", [[LAUNCH], []])
@pytest.mark.parametrize(("peers", "share"), [(1, 1), (2, 1), (9, 4)])
def test_a_long_shared_outage_removes_only_a_third(seed, hooks, peers, share):
    life = Life(seed, hooks=hooks, peers=peers, fleet_trouble=SHARED_OUTAGE, fleet_trouble_seconds=HOUR / 2, **SICK)
    assert 1 <= len(marks_in_trouble(life)) <= share


def test_a_dead_instance_goes_once_the_group_is_whole_again_even_after_hours(seed):
    life = Life(seed, peers=2, fleet_trouble=NO_CAPACITY, fleet_trouble_seconds=2.5 * HOUR, **SICK)
    assert marks_in_trouble(life) == []
    assert life.world.peers.marked == [OWN_ID]


def test_an_instance_that_is_held_calls_auto_scaling_about_once_in_two_minutes(seed):
    life = Life(seed, peers=2, fleet_trouble=NO_CAPACITY, fleet_trouble_seconds=HOUR, **SICK)
    calls = [at for at, service in life.world.calls if service == "autoscaling" and 900 < at < 2700]
    assert 6 <= len(calls) <= 24


@pytest.mark.parametrize("seconds", [10, 20])
def test_a_dead_instance_gets_its_turn_though_its_check_takes_long_to_fail(seed, seconds):
    life = Life(seed, peers=2, failing_check_seconds=seconds, **SICK)
    assert life.sent == ["Unhealthy"]
