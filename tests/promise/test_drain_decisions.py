"""The decisions on the way out of service, as tables."""

import pytest
from promise.test_decisions import record, records

from agent.promise import drain
from agent.promise.group import state_of, target_of
from agent.promise.group_description import Health, TargetHealth
from agent.promise.record import Signal


@pytest.mark.parametrize(
    ("target", "state", "expected"),
    [
        ("Terminated", "InService", True),
        ("Terminated", "Terminating", True),
        ("Terminated", "Terminating:Wait", False),
        ("Terminated", "Terminating:Proceed", False),
        ("Warmed:Stopped", "Warmed:Pending", True),
        ("Warmed:Stopped", "Warmed:Pending:Wait", False),
        ("Warmed:Running", "Warmed:Running", False),
    ],
)
def test_whether_the_hook_is_yet_to_open(target, state, expected):
    assert drain.is_hook_to_come(target_of(target), state_of(state)) is expected


@pytest.mark.parametrize(
    ("own", "other", "expected"),
    [
        (Health.HEALTHY, Health.HEALTHY, False),
        (Health.HEALTHY, Health.DRAINING, True),
        (Health.HEALTHY, Health.INITIAL, True),
        (Health.UNCHECKED, Health.UNCHECKED, False),
        (Health.UNHEALTHY, Health.UNHEALTHY, False),
    ],
)
def test_the_last_healthy_target(own, other, expected):
    targets = [TargetHealth("i-1", own, port=80), TargetHealth("i-1", own, port=81), TargetHealth("i-2", other)]

    assert drain.is_last_healthy(targets, "i-1") is expected


@pytest.mark.parametrize(("until", "expected"), [(1115, 115), (1020, 20), (900, 120), (9999, 120), (None, 120)])
def test_a_wrong_clock_neither_cuts_a_notice_short_nor_stretches_it(until, expected):
    assert drain.notice_seconds(until, wall=1000) == expected


@pytest.mark.parametrize(
    ("target", "retains", "has_other_hooks", "expected"),
    [
        ("Terminated", True, True, True),
        ("Terminated", False, False, False),
        ("Terminated", None, False, True),
        ("Terminated", None, True, False),
        ("Warmed:Stopped", True, False, True),
        ("Warmed:Stopped", None, False, False),
    ],
)
def test_whether_a_failed_drain_abandons(target, retains, has_other_hooks, expected):
    failed = record("on_terminate", 2, "failed", target=target)

    assert drain.abandons(failed, retains=retains, has_other_hooks=has_other_hooks) is expected


@pytest.mark.parametrize(
    ("earlier", "expected"),
    [
        ([], False),
        ([record("on_terminate", 2)], False),
        ([record("on_terminate", 2, "failed")], True),
        ([record("on_terminate", 2, "failed", signals=(Signal("lifecycle", "delivered"),))], False),
        ([record("on_terminate", 2, "failed"), record("on_service", 3)], False),
    ],
)
def test_a_release_answers_for_a_failed_drain_that_reached_no_hook(earlier, expected):
    release = record("release", 4)

    assert drain.has_drain_failed(release, records(record(), *earlier, release)) is expected
