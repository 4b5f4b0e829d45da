"""Calls Elastic Load Balancing, for target groups and classic balancers alike."""

from __future__ import annotations

from typing import Any

from agent.aws.connection import Aws
from agent.deadline import Deadline
from agent.errors import AgentError, Missing
from agent.promise.group_description import Balancer, Health, TargetHealth

_IDENTITY_SECONDS = 3
_GONE = ("TargetGroupNotFound", "LoadBalancerNotFound")

# The reason decides where it is one of these, and otherwise the state does.
_HEALTH_BY_REASON = {
    "Elb.InternalError": Health.UNKNOWN,
    "Target.NotRegistered": Health.UNREGISTERED,
    "Target.HealthCheckDisabled": Health.UNCHECKED,
}
_HEALTH_BY_STATE = {
    "initial": Health.INITIAL,
    "healthy": Health.HEALTHY,
    "unhealthy": Health.UNHEALTHY,
    "unhealthy.draining": Health.UNHEALTHY,  # It has failed its checks, and a network balancer keeps its connections.
    "unused": Health.UNUSED,
    "draining": Health.DRAINING,
}
# A classic balancer has no codes. Its description holds one or more set sentences, and the first match decides.
_HEALTH_BY_PHRASE = {
    "deregistration currently in progress": Health.DRAINING,
    "not currently registered": Health.UNREGISTERED,
    "registration is still in progress": Health.INITIAL,
    "in pending state": Health.INITIAL,
    "transient error": Health.UNKNOWN,
    "UnhealthyThreshold": Health.UNHEALTHY,
    "has not passed the configured": Health.INITIAL,
    "Availability Zone": Health.UNUSED,
    "in stopped state": Health.UNUSED,
    "in terminated state": Health.UNUSED,
}


class Balancers:
    """Each method makes one try.

    It raises Denied if the role may not ask, Missing if the balancer is gone, and Transient if the answer is unknown.
    The error's message begins with the IAM action.
    """

    def __init__(self, aws: Aws) -> None:
        self._aws = aws

    def targets(self, balancer: Balancer, deadline: Deadline) -> tuple[TargetHealth, ...]:
        """Return every registered target. An instance that is not among them is not registered."""
        if balancer.is_classic:
            reply = self._call(balancer, "describe_instance_health", deadline, LoadBalancerName=balancer.id)
            return tuple(parse_classic_health(entry) for entry in reply.get("InstanceStates", []))

        reply = self._call(balancer, "describe_target_health", deadline, TargetGroupArn=balancer.id)
        return tuple(parse_target_health(entry) for entry in reply.get("TargetHealthDescriptions", []))

    def is_in_use(self, balancer: Balancer, deadline: Deadline) -> bool:
        """Tell whether any load balancer sends requests to this target group. Only then are its targets checked."""
        if balancer.is_classic:
            return True
        reply = self._call(balancer, "describe_target_groups", deadline, TargetGroupArns=[balancer.id])
        return any(group.get("LoadBalancerArns") for group in reply.get("TargetGroups", []))

    def deregistration_delay(self, balancer: Balancer, deadline: Deadline) -> float:
        """Return the most seconds that the balancer gives open requests, once a target is deregistered."""
        if balancer.is_classic:
            reply = self._call(balancer, "describe_load_balancer_attributes", deadline, LoadBalancerName=balancer.id)
            draining = reply.get("LoadBalancerAttributes", {}).get("ConnectionDraining", {})
            return float(draining.get("Timeout", 0)) if draining.get("Enabled") else 0

        reply = self._call(balancer, "describe_target_group_attributes", deadline, TargetGroupArn=balancer.id)
        attributes = {entry["Key"]: entry.get("Value") for entry in reply.get("Attributes", [])}
        return float(attributes.get("deregistration_delay.timeout_seconds") or 0)

    def deregister(self, balancer: Balancer, instance_id: str, deadline: Deadline) -> None:
        """Take the instance out, on the port at which its group registered it. This can be repeated."""
        operation = "deregister_instances_from_load_balancer" if balancer.is_classic else "deregister_targets"
        self._call(balancer, operation, deadline, **_instance_parameters(balancer, instance_id))

    def _call(self, balancer: Balancer, operation: str, deadline: Deadline, **request: Any) -> Any:
        service = "elb" if balancer.is_classic else "elbv2"
        action = "elasticloadbalancing:" + operation.title().replace("_", "")
        region = self._aws.own_region(deadline.at_most(_IDENTITY_SECONDS))
        try:
            return self._aws.call(
                service, operation, deadline, region=region, subject=action, is_signal=True, **request
            )
        except AgentError as error:
            if error.answer in _GONE:
                raise Missing("not_found", error.message, answer=error.answer) from error
            raise


def parse_target_health(entry: dict[str, Any]) -> TargetHealth:
    """Parse one of DescribeTargetHealth's descriptions."""
    target = entry["Target"]
    target_health = entry.get("TargetHealth", {})
    state = target_health.get("State", "")
    code = target_health.get("Reason", "")

    health = _HEALTH_BY_REASON.get(code) or _HEALTH_BY_STATE.get(state, Health.UNKNOWN)
    reason = ": ".join(part for part in (state, code, target_health.get("Description")) if part)
    return TargetHealth(target["Id"], health, reason, target.get("Port"))


def parse_classic_health(entry: dict[str, Any]) -> TargetHealth:
    """Parse one of DescribeInstanceHealth's states."""
    state = entry.get("State", "")
    description = entry.get("Description", "")
    reason = state if description in ("", "N/A") else f"{state}: {description}"
    return TargetHealth(entry["InstanceId"], _classic_health(state, description), reason)


def _classic_health(state: str, description: str) -> Health:
    # The description comes first, as an instance that is draining may still be called InService.
    for phrase, health in _HEALTH_BY_PHRASE.items():
        if phrase in description:
            return health
    if state == "InService":
        return Health.HEALTHY
    if state == "OutOfService":
        return Health.UNHEALTHY
    return Health.UNKNOWN


def _instance_parameters(balancer: Balancer, instance_id: str) -> dict[str, Any]:
    """Return the parameters that name the instance in that balancer."""
    if balancer.is_classic:
        return {"LoadBalancerName": balancer.id, "Instances": [{"InstanceId": instance_id}]}
    return {"TargetGroupArn": balancer.id, "Targets": [{"Id": instance_id}]}
