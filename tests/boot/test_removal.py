"""Only a failed launch removes an instance."""

import pytest

from .harness.guest import NO_AGENT
from .harness.verdicts import verdicts_tried


@pytest.fixture
def aws(aws):
    """With no hook to abandon, removal is up to `on_failure`."""
    aws.add_group(hooks=[])
    return aws


def test_a_failed_launch_is_marked_unhealthy(machine, aws):
    machine.configure("steps: [{run: exit 1}]")
    machine.boot()

    machine.wait_until(lambda: aws.group.health, "the instance to be marked")
    assert aws.group.health == ["Unhealthy"]
    assert aws.stack.signals == ["FAILURE"]


def test_poweroff_comes_after_the_failure_is_signalled(machine, aws):
    machine.configure("{on_failure: poweroff, steps: [{run: exit 1}]}")
    machine.boot()

    machine.wait_until_off()

    assert aws.stack.signals == ["FAILURE"]
    assert machine.on_disk("/var/lib/bootstrap-agent/exit-code").read_text() == "1\n"

    # Someone who starts it again to look at the logs must get the chance.
    machine.boot()
    machine.wait_for_cloud_init()
    machine.wait_for_agent_to_end()
    assert machine.run("systemctl is-system-running --wait", check=False).stdout in ("running\n", "degraded\n")


@pytest.mark.parametrize("on_failure", ["unhealthy", "poweroff"])
def test_a_run_by_hand_on_a_live_host_removes_nothing(machine, aws, on_failure):
    machine.configure(f"{{on_failure: {on_failure}, steps: [{{run: exit 1}}]}}")
    machine.boot(NO_AGENT)
    machine.wait_for_cloud_init()

    assert machine.run("bootstrap-agent run", check=False).returncode == 1

    machine.wait_for_agent_to_end()
    assert verdicts_tried(aws) == {"FAILURE"}
    assert machine.run("systemctl is-system-running --wait", check=False).stdout == "running\n"
