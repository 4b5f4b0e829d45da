"""The promise, as assertions: every listener hears one verdict, and the other is never even tried."""

from __future__ import annotations

from agent.tools.simulator import SimulatedAws

from .guest import Guest


def assert_success(guest: Guest, aws: SimulatedAws) -> None:
    _assert_heard(guest, aws, "SUCCESS", "CONTINUE")
    assert guest.read("/var/lib/bootstrap-agent/exit-code") == "0\n"
    assert guest.status()["state"] == "succeeded"


def assert_failure(guest: Guest, aws: SimulatedAws) -> None:
    assert_failure_was_heard(guest, aws)
    assert guest.read("/var/lib/bootstrap-agent/exit-code") == "1\n"
    assert guest.status()["state"] == "failed"


def assert_failure_was_heard(guest: Guest, aws: SimulatedAws) -> None:
    """For a guest that can no longer be asked for its status."""
    _assert_heard(guest, aws, "FAILURE", "ABANDON")


def wait_for_listeners(guest: Guest, aws: SimulatedAws) -> None:
    guest.wait_until(lambda: aws.stack.signals and aws.group.results, "both listeners to hear")


def verdicts_tried(aws: SimulatedAws) -> set[str]:
    """Refused calls count too: a second verdict is a fault even when AWS ignores it."""
    keys = ("Status", "LifecycleActionResult", "HealthStatus")
    return {call.params[key] for call in aws.calls for key in keys if key in call.params}


def _assert_heard(guest: Guest, aws: SimulatedAws, signal: str, result: str) -> None:
    wait_for_listeners(guest, aws)
    guest.wait_for_agent_to_end()
    assert aws.stack.signals == [signal]
    assert [heard for _, heard in aws.group.results] == [result]
    # An ABANDON that is slow to be accepted is backed up by marking the instance.
    backup = {"Unhealthy"} if result == "ABANDON" else set()
    assert verdicts_tried(aws) - backup == {signal, result}, verdicts_tried(aws)
