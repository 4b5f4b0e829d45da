"""What holds for the listeners together."""

import pytest
from harness import until

from agent.tools.simulator import FAULTS, Fault, Hook

GOOD = "steps: []"
CONTINUED = [("bootstrap-launch", "CONTINUE")]


def test_tags_come_from_the_api_where_imds_shows_none(host, fleet):
    fleet.instance.tags_in_imds = False

    host.succeed(GOOD)

    assert fleet.stack.signals == ["SUCCESS"]
    assert fleet.group.results == CONTINUED


def test_a_stack_that_is_not_waiting_and_an_expired_handle_are_not_needed(host, aws):
    aws.add_stack(waiting=False)
    aws.add_group(hooks=[Hook("bootstrap-launch")])

    host.succeed(GOOD, "--wait-handle", aws.wait_handle(expired=True))

    assert host.published_signals() == {
        "codedeploy": "delivered",
        "lifecycle": "delivered",
        "cloudformation": "not_needed",
        "wait_handle": "not_needed",
    }
    until(lambda: not host.processes())


def test_signals_get_through_throttling_and_lost_replies(host, fleet):
    for service, action in (("cloudformation", "SignalResource"), ("autoscaling", "CompleteLifecycleAction")):
        fleet.inject(Fault("throttle", service, action, times=1))
        fleet.inject(Fault("lose_reply", service, action, times=1))

    result = host.run(GOOD)

    assert result.code == 0
    assert set(host.published_signals().values()) == {"delivered"}
    assert fleet.stack.signals == ["SUCCESS"]
    assert fleet.group.results == CONTINUED


@pytest.fixture
def run_with_denied_hook(host, fleet):
    FAULTS["lifecycle-denied"].apply(fleet)
    return host.run(GOOD)


def test_a_denied_listener_blocks_no_other_and_the_exit_code_says_so(host, fleet, run_with_denied_hook):
    assert run_with_denied_hook.code == 5
    assert fleet.stack.signals == ["SUCCESS"]
    assert host.published_signals()["lifecycle"] == "pending"


def test_a_denied_listener_is_told_once_it_is_allowed(fleet, run_with_denied_hook):
    fleet.clear_faults()

    until(lambda: fleet.group.results == CONTINUED)


def test_listeners_can_be_turned_off(host, fleet):
    host.succeed(f"signals: {{cloudformation: false, lifecycle: false}}\n{GOOD}")

    assert fleet.stack.signals == []
    assert fleet.group.results == []
    assert fleet.group.heartbeats == []
