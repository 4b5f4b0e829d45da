"""Elastic Load Balancing's API for target groups, which application and network balancers have."""

from __future__ import annotations

import math
from typing import Any

from .account import Account
from .balancer import Balancer
from .policy import authorize, tag_context
from .replies import AwsError, invalid, required, result
from .request import Request
from .server import Reply

# These are from "Health check reason codes" in the Application Load Balancer guide.
_DESCRIPTIONS = {
    "Elb.InitialHealthChecking": "Initial health checks in progress",
    "Elb.InternalError": "Health checks failed due to an internal error",
    "Elb.RegistrationInProgress": "Target registration is in progress",
    "Target.DeregistrationInProgress": "Target deregistration is in progress",
    "Target.FailedHealthChecks": "Health checks failed",
    "Target.HealthCheckDisabled": "Health checks are disabled",
    "Target.InvalidState": "Target is in the stopped state",
    "Target.IpUnusable": "The IP address cannot be used as a target, as it is in use by a load balancer",
    "Target.NotInUse": "Target group is not configured to receive traffic from the load balancer",
    "Target.NotRegistered": "Target is not registered to the target group",
    "Target.ResponseCodeMismatch": "Health checks failed with these codes: [502]",
    "Target.Timeout": "Request timed out",
}


def describe_target_groups(aws: Account, request: Request) -> Reply:
    authorize(aws, request)
    arns = request.members("TargetGroupArns.member")
    target_groups = [_target_group(aws, arn) for arn in arns] or _target_groups(aws)
    return result(request, {"TargetGroups": [_describe_target_group(aws, each) for each in target_groups]})


def describe_attributes(aws: Account, request: Request) -> Reply:
    authorize(aws, request)
    target_group = _target_group(aws, required(request, "TargetGroupArn"))
    attributes = [
        {"Key": "stickiness.enabled", "Value": "false"},
        {"Key": "deregistration_delay.timeout_seconds", "Value": math.ceil(target_group.deregistration_delay)},
    ]
    return result(request, {"Attributes": attributes})


def describe_target_health(aws: Account, request: Request) -> Reply:
    authorize(aws, request)
    target_group = _target_group(aws, required(request, "TargetGroupArn"))
    targets = request.member_fields("Targets.member", "Id") or list(target_group.targets)
    descriptions = [_describe_target(target_group, target) for target in targets]
    return result(request, {"TargetHealthDescriptions": descriptions})


def register_targets(aws: Account, request: Request) -> Reply:
    target_group = _target_group_to_change(aws, request)
    for target in _required_targets(request):
        target_group.register(target)
    return result(request, {})


def deregister_targets(aws: Account, request: Request) -> Reply:
    target_group = _target_group_to_change(aws, request)
    # The API reference says that this succeeds for a target that does not exist.
    for target in _required_targets(request):
        target_group.deregister(target)
    return result(request, {})


def _describe_target_group(aws: Account, target_group: Balancer) -> dict[str, Any]:
    is_network = target_group.kind == "network"
    balancer_type = "net" if is_network else "app"
    resource = f"loadbalancer/{balancer_type}/{target_group.name}/50dc6c495c0c9188"
    balancer_arn = aws.instance.arn("elasticloadbalancing", resource)
    return {
        "TargetGroupArn": target_group.arn,
        "TargetGroupName": target_group.name,
        "Protocol": "TCP" if is_network else "HTTP",
        "Port": target_group.port,
        "TargetType": "instance",
        "HealthCheckEnabled": True,
        # These four are the defaults in the API reference for CreateTargetGroup.
        "HealthCheckIntervalSeconds": 30,
        "HealthCheckTimeoutSeconds": 10 if is_network else 6,
        "HealthyThresholdCount": 5,
        "UnhealthyThresholdCount": 2,
        "LoadBalancerArns": [balancer_arn] if target_group.in_use else [],
    }


def _describe_target(target_group: Balancer, target: str) -> dict[str, Any]:
    health = target_group.health_of(target)
    description = _DESCRIPTIONS[health.reason] if health.reason else None
    return {
        "Target": {"Id": target, "Port": target_group.port},
        "HealthCheckPort": target_group.port,
        "TargetHealth": {"State": health.state, "Reason": health.reason, "Description": description},
    }


def _target_groups(aws: Account) -> list[Balancer]:
    return [balancer for balancer in aws.balancers if not balancer.is_classic]


def _target_group(aws: Account, arn: str) -> Balancer:
    for target_group in _target_groups(aws):
        if target_group.arn == arn:
            return target_group
    raise AwsError(400, "TargetGroupNotFound", "One or more target groups not found")  # The text is reported.


def _target_group_to_change(aws: Account, request: Request) -> Balancer:
    target_group = _target_group(aws, required(request, "TargetGroupArn"))
    authorize(aws, request, target_group.arn, tag_context("elasticloadbalancing", target_group.tags))
    return target_group


def _required_targets(request: Request) -> list[str]:
    targets = request.member_fields("Targets.member", "Id")
    if not targets:
        raise invalid(request, "Targets must be specified")  # A guess.
    return targets
