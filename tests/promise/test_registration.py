"""What each answer of a load balancer means. The states and reasons are those of AWS's API references."""

import pytest

from agent.aws.balancers import parse_classic_health, parse_target_health
from agent.promise.group_description import Health, TargetHealth
from agent.promise.register import Decision, decide

HEALTHY = Health.HEALTHY
UNHEALTHY = Health.UNHEALTHY


@pytest.mark.parametrize(
    ("state", "reason", "health"),
    [
        ("healthy", None, HEALTHY),
        ("initial", "Elb.RegistrationInProgress", Health.INITIAL),
        ("initial", "Elb.InitialHealthChecking", Health.INITIAL),
        ("unhealthy", "Target.ResponseCodeMismatch", UNHEALTHY),
        ("unhealthy", "Target.Timeout", UNHEALTHY),
        ("unhealthy", "Target.FailedHealthChecks", UNHEALTHY),
        ("unhealthy", "Elb.InternalError", Health.UNKNOWN),
        ("unhealthy.draining", "Target.FailedHealthChecks", UNHEALTHY),
        ("unused", "Target.NotRegistered", Health.UNREGISTERED),
        ("unused", "Target.NotInUse", Health.UNUSED),
        ("unused", "Target.InvalidState", Health.UNUSED),
        ("unused", "Target.IpUnusable", Health.UNUSED),
        ("draining", "Target.DeregistrationInProgress", Health.DRAINING),
        ("unavailable", "Target.HealthCheckDisabled", Health.UNCHECKED),
        ("unavailable", "Elb.InternalError", Health.UNKNOWN),
        ("a new state", None, Health.UNKNOWN),
    ],
)
def test_the_health_in_a_target_group(state, reason, health):
    said = {"State": state, "Reason": reason} if reason else {"State": state}
    assert parse_target_health({"Target": {"Id": "i-1"}, "TargetHealth": said}).health is health


@pytest.mark.parametrize(
    ("state", "description", "health"),
    [
        ("InService", "N/A", HEALTHY),
        ("InService", "Instance deregistration currently in progress.", Health.DRAINING),
        ("Unknown", "A transient error occurred. Please try again later.", Health.UNKNOWN),
        ("OutOfService", "Instance has failed at least the UnhealthyThreshold number of health checks", UNHEALTHY),
        ("OutOfService", "Instance has not passed the configured HealthyThreshold number of", Health.INITIAL),
        ("OutOfService", "Instance registration is still in progress.", Health.INITIAL),
        ("OutOfService", "Instance is in pending state.", Health.INITIAL),
        ("OutOfService", "Instance is not currently registered with the LoadBalancer.", Health.UNREGISTERED),
        ("OutOfService", "Instance is in the EC2 Availability Zone for which LoadBalancer is not", Health.UNUSED),
        ("OutOfService", "Disable Availability Zone is currently in progress.", Health.UNUSED),
        ("OutOfService", "Instance is in stopped state.", Health.UNUSED),
        ("OutOfService", "Instance is in terminated state.", Health.UNUSED),
        ("OutOfService", "A new sentence.", UNHEALTHY),
    ],
)
def test_the_health_in_a_classic_balancer(state, description, health):
    entry = {"InstanceId": "i-1", "State": state, "Description": description}
    assert parse_classic_health(entry).health is health


@pytest.mark.parametrize(
    ("own", "others", "decision"),
    [
        ([HEALTHY], [UNHEALTHY], Decision.ACCEPT),
        ([Health.UNCHECKED], [], Decision.ACCEPT),
        ([], [], Decision.WAIT),
        ([Health.INITIAL], [], Decision.WAIT),
        ([Health.UNKNOWN], [], Decision.WAIT),
        ([Health.DRAINING], [], Decision.WAIT),
        ([UNHEALTHY], [HEALTHY], Decision.WAIT),
        ([Health.UNUSED], [HEALTHY], Decision.WAIT),
        ([UNHEALTHY], [HEALTHY, UNHEALTHY], Decision.WAIT),
        ([UNHEALTHY], [HEALTHY, Health.DRAINING, Health.DRAINING], Decision.WAIT),
        ([UNHEALTHY], [HEALTHY, Health.INITIAL, Health.INITIAL], Decision.WAIT),
        ([UNHEALTHY], [Health.UNKNOWN], Decision.WAIT),
        ([UNHEALTHY], [], Decision.ACCEPT_UNPROVED),
        ([UNHEALTHY], [Health.INITIAL], Decision.ACCEPT_UNPROVED),
        ([UNHEALTHY], [HEALTHY, UNHEALTHY, UNHEALTHY], Decision.ACCEPT_UNPROVED),
        ([HEALTHY, UNHEALTHY], [HEALTHY], Decision.WAIT),
        ([Health.DRAINING, HEALTHY], [HEALTHY], Decision.ACCEPT),
    ],
)
def test_what_the_targets_decide(own, others, decision):
    targets = [TargetHealth("i-1", health) for health in own]
    targets += [TargetHealth(f"i-other{number}", health) for number, health in enumerate(others)]
    assert decide("i-1", targets, were_others_healthy=False) is decision


@pytest.mark.parametrize("others", [[], [UNHEALTHY], [Health.DRAINING], [HEALTHY, UNHEALTHY, UNHEALTHY, UNHEALTHY]])
def test_targets_that_fail_after_a_healthy_first_answer_are_no_excuse(others):
    targets = [TargetHealth("i-1", UNHEALTHY)]
    targets += [TargetHealth(f"i-other{number}", health) for number, health in enumerate(others)]
    assert decide("i-1", targets, were_others_healthy=True) is Decision.WAIT


def test_a_port_that_fails_on_every_instance_does_not_count_against_this_one():
    targets = []
    for instance_id in ("i-1", "i-2", "i-3"):
        targets.append(TargetHealth(instance_id, HEALTHY, port=80))
        targets.append(TargetHealth(instance_id, UNHEALTHY, port=8080))
    assert decide("i-1", targets, were_others_healthy=False) is Decision.ACCEPT_UNPROVED
