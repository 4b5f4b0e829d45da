"""Auto Scaling's API."""

from __future__ import annotations

import math
import time
from typing import Any

from .account import Account
from .group import Group, Hook
from .policy import authorize
from .replies import invalid, required, result
from .request import Request
from .server import Reply

_TRANSITIONS = {
    "launch": "autoscaling:EC2_INSTANCE_LAUNCHING",
    "terminate": "autoscaling:EC2_INSTANCE_TERMINATING",
}


def describe_instances(aws: Account, request: Request) -> Reply:
    authorize(aws, request)
    ids = request.members("InstanceIds.member")
    is_asked_for = not ids or aws.instance.id in ids
    is_hidden = request.call.fault == "absent"

    instances = []
    if aws.group and is_asked_for and not is_hidden:
        instance = _describe_instance(aws, aws.group)
        instance["AutoScalingGroupName"] = aws.group.name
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
    pool = None
    if group.pool_state:
        pool = {
            "MinSize": 0,
            "PoolState": group.pool_state,
            "InstanceReusePolicy": {"ReuseOnScaleIn": group.reuse},
        }
    instances = []
    if group.state.startswith("Warmed:"):
        instances.append(_describe_instance(aws, group))
    return result(request, {"WarmPoolConfiguration": pool, "Instances": instances})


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


def _describe_instance(aws: Account, group: Group) -> dict[str, Any]:
    return {
        "InstanceId": aws.instance.id,
        "InstanceType": aws.instance.type,
        "AvailabilityZone": aws.instance.zone,
        "LifecycleState": group.state,
        "HealthStatus": group.health[-1].upper() if group.health else "HEALTHY",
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
        for key, value in aws.group.tags.items():
            context[f"aws:ResourceTag/{key}"] = value
            context[f"autoscaling:ResourceTag/{key}"] = value
    resource = f"autoScalingGroup:6d1f0c52-0000-4000-8000-000000000002:autoScalingGroupName/{name}"
    authorize(aws, request, aws.instance.arn("autoscaling", resource), context)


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
