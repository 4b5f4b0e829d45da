"""Auto Scaling's API."""

from __future__ import annotations

import math
import time
from typing import Any

from .account import Account
from .group import Group, Hook, Peer
from .policy import authorize, tag_context
from .replies import invalid, required, result, timestamp
from .request import Request
from .server import Reply

_TRANSITIONS = {
    "launch": "autoscaling:EC2_INSTANCE_LAUNCHING",
    "terminate": "autoscaling:EC2_INSTANCE_TERMINATING",
}


def describe_groups(aws: Account, request: Request) -> Reply:
    authorize(aws, request)
    names = request.members("AutoScalingGroupNames.member")
    groups = []
    # A name that no group has is left out, and is no error.
    if aws.group and (not names or aws.group.name in names):
        description = _describe_group(aws, aws.group)
        if request.params.get("IncludeInstances") == "false":
            description["Instances"] = []
        groups.append(description)
    return result(request, {"AutoScalingGroups": groups})


def describe_instances(aws: Account, request: Request) -> Reply:
    authorize(aws, request)
    ids = request.members("InstanceIds.member")
    is_asked_for = not ids or aws.instance.id in ids
    is_hidden = request.call.fault == "absent"

    instances = []
    if aws.group and is_asked_for and not is_hidden:
        instance = _describe_instance(aws, aws.group)
        instance["AutoScalingGroupName"] = aws.group.name
        # The API reference's example shows that this call, unlike the others, answers in capitals.
        instance["HealthStatus"] = aws.group.health_status.upper()
        instances.append(instance)
    return result(request, {"AutoScalingInstances": instances})


def describe_hooks(aws: Account, request: Request) -> Reply:
    authorize(aws, request)
    group = _named_group(aws, request)
    names = request.members("LifecycleHookNames.member")
    hooks = [_describe_hook(group, hook) for hook in group.hooks if not names or hook.name in names]
    return result(request, {"LifecycleHooks": hooks})


def describe_warm_pool(aws: Account, request: Request) -> Reply:
    authorize(aws, request)
    group = _named_group(aws, request)
    instances = []
    if group.state.startswith("Warmed:"):
        instances.append(_describe_instance(aws, group))
    return result(request, {"WarmPoolConfiguration": _describe_pool(group), "Instances": instances})


def complete_action(aws: Account, request: Request) -> Reply:
    outcome = required(request, "LifecycleActionResult", "CONTINUE", "ABANDON")
    group, hook = _waiting_hook(aws, request)
    group.complete(hook, outcome)
    return result(request, {})


def record_heartbeat(aws: Account, request: Request) -> Reply:
    group, hook = _waiting_hook(aws, request)
    group.heartbeat(hook)
    return result(request, {})


def set_health(aws: Account, request: Request) -> Reply:
    status = required(request, "HealthStatus", "Healthy", "Unhealthy")
    instance_id = required(request, "InstanceId")
    group = aws.group
    _authorize_on_group(aws, request, group.name if group else "")
    if group is None or instance_id != aws.instance.id:
        message = f"Instance Id not found - No managed instance found for instance ID: {instance_id}"
        raise invalid(request, message)  # A guess.

    # A guess: before InService the grace period has not begun, so all of it lies ahead.
    age = int(time.monotonic() - group.entered) if group.state == "InService" else 0
    respects_grace_period = request.params.get("ShouldRespectGracePeriod") != "false"
    if respects_grace_period and age < group.grace_period:
        message = (
            f"The age of the instance ({age} seconds) is less than "
            f"the configured grace period of {group.grace_period} seconds"
        )
        raise invalid(request, message)  # Reported.

    group.health.append(status)
    aws.timeline.note("health", f"the instance is marked {status}")
    return result(request, {})


def _describe_hook(group: Group, hook: Hook) -> dict[str, Any]:
    return {
        "LifecycleHookName": hook.name,
        "AutoScalingGroupName": group.name,
        "LifecycleTransition": _TRANSITIONS[hook.transition],
        "HeartbeatTimeout": math.ceil(hook.heartbeat_timeout),
        "GlobalTimeout": math.ceil(hook.global_timeout),
        "DefaultResult": hook.default_result,
    }


def _describe_group(aws: Account, group: Group) -> dict[str, Any]:
    fleet = group.fleet
    # A guess: only DescribeWarmPool lists the instances of the warm pool.
    members = [member for member in fleet.members if not member.state.startswith("Warmed:")]
    desired_capacity = len(members) if fleet.desired_capacity is None else fleet.desired_capacity
    classic_names = [balancer.name for balancer in fleet.balancers if balancer.is_classic]
    target_group_arns = [balancer.arn for balancer in fleet.balancers if not balancer.is_classic]
    traffic_sources = [{"Identifier": name, "Type": "elb"} for name in classic_names]
    traffic_sources += [{"Identifier": arn, "Type": "elbv2"} for arn in target_group_arns]
    on_abandon = "retain" if fleet.retains_abandoned else "terminate"
    return {
        "AutoScalingGroupName": group.name,
        "AutoScalingGroupARN": _group_arn(aws, group.name),
        "MinSize": 0,
        "MaxSize": max(desired_capacity, len(members)),
        "DesiredCapacity": desired_capacity,
        "DefaultCooldown": 300,
        "AvailabilityZones": [aws.instance.zone],
        "LoadBalancerNames": classic_names,
        "TargetGroupARNs": target_group_arns,
        "TrafficSources": traffic_sources,
        "HealthCheckType": "EC2",
        "HealthCheckGracePeriod": group.grace_period,
        "Instances": [_describe_instance(aws, member) for member in members],
        "CreatedTime": timestamp(aws.instance.pending_time.timestamp()),
        "Tags": [{"Key": key, "Value": value} for key, value in group.tags.items()],
        "WarmPoolConfiguration": _describe_pool(group),
        "InstanceLifecyclePolicy": {"RetentionTriggers": {"TerminateHookAbandon": on_abandon}},
    }


def _describe_pool(group: Group) -> dict[str, Any] | None:
    if not group.pool_state:
        return None
    return {
        "MinSize": 0,
        "PoolState": group.pool_state,
        "InstanceReusePolicy": {"ReuseOnScaleIn": group.reuse},
    }


def _describe_instance(aws: Account, member: Group | Peer) -> dict[str, Any]:
    return {
        "InstanceId": member.instance_id,
        "InstanceType": aws.instance.type,
        "AvailabilityZone": aws.instance.zone,
        "LifecycleState": member.state,
        "HealthStatus": member.health_status,
        "ProtectedFromScaleIn": False,
    }


def _named_group(aws: Account, request: Request) -> Group:
    name = required(request, "AutoScalingGroupName")
    if aws.group is None or aws.group.name != name:
        raise invalid(request, f"AutoScalingGroup name not found - no such group: {name}")  # A guess.
    return aws.group


def _authorize_on_group(aws: Account, request: Request, name: str) -> None:
    context = {}
    if aws.group and aws.group.name == name:
        context = tag_context("autoscaling", aws.group.tags)
    authorize(aws, request, _group_arn(aws, name), context)


def _group_arn(aws: Account, name: str) -> str:
    resource = f"autoScalingGroup:6d1f0c52-0000-4000-8000-000000000002:autoScalingGroupName/{name}"
    return aws.instance.arn("autoscaling", resource)


def _waiting_hook(aws: Account, request: Request) -> tuple[Group, Hook]:
    _authorize_on_group(aws, request, required(request, "AutoScalingGroupName"))
    group = _named_group(aws, request)
    name = required(request, "LifecycleHookName")
    instance_id = required(request, "InstanceId")
    for hook in group.waiting:
        if hook.name == name and instance_id == aws.instance.id:
            return group, hook
    # Reported. That it covers too early, already done, timed out and the wrong hook alike is a guess.
    raise invalid(request, f"No active Lifecycle Action found with instance ID {instance_id}")
