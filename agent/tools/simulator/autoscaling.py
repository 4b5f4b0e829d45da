"""Auto Scaling's API."""

from __future__ import annotations

import math
import time
from typing import TYPE_CHECKING, Any

from .group import Group, Hook
from .policy import authorize
from .replies import invalid, required, result
from .request import Request
from .server import Reply

if TYPE_CHECKING:
    from .simulator import SimulatedAws

_TRANSITIONS = {
    "launch": "autoscaling:EC2_INSTANCE_LAUNCHING",
    "terminate": "autoscaling:EC2_INSTANCE_TERMINATING",
}


def describe_instances(aws: SimulatedAws, request: Request) -> Reply:
    authorize(aws, request)
    ids = request.members("InstanceIds.member") or [aws.instance.id]
    found = []
    if aws.group and aws.instance.id in ids and request.call.fault != "absent":
        found.append({**_instance(aws, aws.group), "AutoScalingGroupName": aws.group.name})
    return result(request, {"AutoScalingInstances": found})


def describe_hooks(aws: SimulatedAws, request: Request) -> Reply:
    authorize(aws, request)
    group, names = _group(aws, request), request.members("LifecycleHookNames.member")
    hooks = [
        {
            "LifecycleHookName": hook.name,
            "AutoScalingGroupName": group.name,
            "LifecycleTransition": _TRANSITIONS[hook.transition],
            "HeartbeatTimeout": math.ceil(hook.heartbeat_timeout),
            "GlobalTimeout": math.ceil(hook.global_timeout),
            "DefaultResult": hook.default_result,
        }
        for hook in group.hooks
        if not names or hook.name in names
    ]
    return result(request, {"LifecycleHooks": hooks})


def describe_warm_pool(aws: SimulatedAws, request: Request) -> Reply:
    authorize(aws, request)
    group = _group(aws, request)
    pool = {
        "MinSize": 0,
        "PoolState": group.pool_state,
        "InstanceReusePolicy": {"ReuseOnScaleIn": group.reuse},
    }
    warmed = [_instance(aws, group)] if group.state.startswith("Warmed:") else []
    return result(request, {"WarmPoolConfiguration": pool if group.pool_state else None, "Instances": warmed})


def complete_action(aws: SimulatedAws, request: Request) -> Reply:
    outcome = required(request, "LifecycleActionResult", "CONTINUE", "ABANDON")
    group, hook = _open_hook(aws, request)
    group.complete(hook, outcome)
    return result(request, {})


def record_heartbeat(aws: SimulatedAws, request: Request) -> Reply:
    group, hook = _open_hook(aws, request)
    group.heartbeat(hook)
    return result(request, {})


def set_health(aws: SimulatedAws, request: Request) -> Reply:
    status, instance_id = (
        required(request, "HealthStatus", "Healthy", "Unhealthy"),
        required(request, "InstanceId"),
    )
    group = aws.group
    _authorize_on_group(aws, request, group.name if group else "")
    if group is None or instance_id != aws.instance.id:  # a guess
        raise invalid(request, f"Instance Id not found - No managed instance found for instance ID: {instance_id}")
    # A guess: before InService the grace period has not begun, so all of it lies ahead.
    age = int(time.monotonic() - group.entered) if group.state == "InService" else 0
    if request.params.get("ShouldRespectGracePeriod") != "false" and age < group.grace_period:
        raise invalid(  # reported
            request,
            f"The age of the instance ({age} seconds) is less than "
            f"the configured grace period of {group.grace_period} seconds",
        )
    group.health.append(status)
    aws.timeline.note("health", f"the instance is marked {status}")
    return result(request, {})


def _instance(aws: SimulatedAws, group: Group) -> dict[str, Any]:
    return {
        "InstanceId": aws.instance.id,
        "InstanceType": aws.instance.type,
        "AvailabilityZone": aws.instance.zone,
        "LifecycleState": group.state,
        "HealthStatus": group.health[-1].upper() if group.health else "HEALTHY",
        "ProtectedFromScaleIn": False,
    }


def _group(aws: SimulatedAws, request: Request) -> Group:
    name = required(request, "AutoScalingGroupName")
    if aws.group is None or aws.group.name != name:
        raise invalid(request, f"AutoScalingGroup name not found - no such group: {name}")  # a guess
    return aws.group


def _authorize_on_group(aws: SimulatedAws, request: Request, name: str) -> None:
    tags = aws.group.tags if aws.group and aws.group.name == name else {}
    context = {f"{owner}:ResourceTag/{key}": tags[key] for key in tags for owner in ("aws", "autoscaling")}
    resource = f"autoScalingGroup:6d1f0c52-0000-4000-8000-000000000002:autoScalingGroupName/{name}"
    authorize(aws, request, aws.instance.arn("autoscaling", resource), context)


def _open_hook(aws: SimulatedAws, request: Request) -> tuple[Group, Hook]:
    _authorize_on_group(aws, request, required(request, "AutoScalingGroupName"))
    group = _group(aws, request)
    name, instance_id = required(request, "LifecycleHookName"), required(request, "InstanceId")
    for hook in group.waiting:
        if hook.name == name and instance_id == aws.instance.id:
            return group, hook
    # Reported. That it covers too early, already done, timed out and the wrong hook alike is a guess.
    raise invalid(request, f"No active Lifecycle Action found with instance ID {instance_id}")
