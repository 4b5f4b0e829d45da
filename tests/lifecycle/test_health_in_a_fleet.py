"""A failing health check must not take the whole group down, nor keep a dead instance."""

import contextlib

import pytest
from harness import Host, until
from lifecycle.phases import wait_until_settled

from agent.tools.simulator import Fault, SimulatedAws

WAITING = "not marked yet: "
UNLIMITED = "autoscaling:DescribeAutoScalingGroups"


@pytest.fixture
def database(tmp_path):
    """The dependency that every instance's check needs. It is up while this file exists."""
    path = tmp_path / "database"
    path.touch()
    return path


def checking(path):
    return {"health": {"check": str(path), "every": 0.2, "failures": 2}}


def detail_of_report(host):
    signals = host.published()["phases"].get("health", {}).get("signals", [])
    return next((signal["detail"] for signal in signals if signal["target"] == "health"), "")


def test_an_outage_that_fails_three_instances_at_once_removes_one(host, fleet, database, tmp_path):
    with contextlib.ExitStack() as stack:
        instances = {host: fleet}
        for number in (2, 3):
            other = stack.enter_context(SimulatedAws())
            other.join(fleet, f"i-0000000000000000{number}")
            directory = tmp_path / f"instance-{number}"
            directory.mkdir()
            instances[stack.enter_context(Host(directory, other.environment()))] = other
        for instance in instances:
            instance.succeed(checking(database))

        database.unlink()
        until(lambda: all(detail_of_report(instance) for instance in instances))
        until(lambda: any(aws.group.health for aws in instances.values()), seconds=300)
        database.touch()

        details = sorted(wait_until_settled(instance, "health")["signals"][-1]["detail"] for instance in instances)
        assert details == ["marked unhealthy", *["withdrawn: the check passes again"] * 2]
        assert sorted(aws.group.health for aws in instances.values()) == [[], [], ["Unhealthy"]]


def test_an_instance_says_why_it_stays_while_a_replacement_fails_and_goes_once_it_can(host, fleet, database):
    replacement = fleet.group.add_peer(state="Pending:Wait")
    host.succeed(checking(database))

    database.unlink()

    until(lambda: detail_of_report(host).startswith(WAITING))
    assert "desired capacity (1 of 2) is not healthy and in service" in host.agent("status").stdout
    assert fleet.group.health == []

    replacement.state = "Terminating"
    fleet.group.fleet.desired_capacity = 1

    until(lambda: fleet.group.health, seconds=400)


@pytest.mark.parametrize("is_denied", [True, False])
def test_status_and_doctor_say_from_the_launch_on_if_the_role_may_not_see_the_group(host, fleet, database, is_denied):
    if is_denied:
        fleet.inject(Fault("deny", "autoscaling", "DescribeAutoScalingGroups"))

    host.succeed(checking(database))

    assert ("removes them all" in host.agent("status").stdout) == is_denied
    assert ("can remove every instance" in host.agent("doctor").output) == is_denied


def test_a_role_that_may_not_see_the_group_marks_the_instance_and_status_says_so(host, fleet, database):
    fleet.group.add_peer(health_status="Unhealthy")
    fleet.inject(Fault("deny", "autoscaling", "DescribeAutoScalingGroups"))
    host.succeed(checking(database))

    database.unlink()

    report = wait_until_settled(host, "health")
    assert fleet.group.health == ["Unhealthy"]
    assert [UNLIMITED in warning for warning in report["warnings"]] == [True]
