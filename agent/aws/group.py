"""Reads the instance's Auto Scaling group. Its name comes from a tag or from the group's list. Either can be late."""

from __future__ import annotations

import email.utils
from typing import Any, Callable, NamedTuple

from agent.aws.connection import Aws
from agent.aws.tags import GROUP_TAG, read_imds_tags
from agent.deadline import Deadline
from agent.promise.group import state_of
from agent.promise.group_description import Balancer, GroupDescription, Member


class Membership(NamedTuple):
    """Both fields are empty if no group lists the instance."""

    group: str = ""
    lifecycle_state: str = ""


def read_group_tag(aws: Aws, deadline: Deadline) -> str | None:
    """Return the group's name; "" if IMDS shows tags but not that one; and None if it shows no tags."""
    tags = read_imds_tags(aws, [GROUP_TAG], deadline)
    if tags is None:
        return None
    return tags.get(GROUP_TAG, "")


def read_membership(call_auto_scaling: Callable[..., Any], instance_id: str, deadline: Deadline) -> Membership:
    """The caller supplies the way to call, as a config's lookup waits and retries whereas a signal must not."""
    reply = call_auto_scaling("describe_auto_scaling_instances", deadline, InstanceIds=[instance_id])
    instances = reply.get("AutoScalingInstances")
    if not instances:
        return Membership()

    instance = instances[0]
    return Membership(instance.get("AutoScalingGroupName", ""), instance.get("LifecycleState", ""))


def read_description(call_auto_scaling: Callable[..., Any], name: str, deadline: Deadline) -> GroupDescription | None:
    """Return None if there is no such group."""
    reply = call_auto_scaling("describe_auto_scaling_groups", deadline, AutoScalingGroupNames=[name])
    groups = reply.get("AutoScalingGroups")
    if not groups:
        return None

    group = groups[0]
    retention = group.get("InstanceLifecyclePolicy", {}).get("RetentionTriggers", {})
    return GroupDescription(
        balancers=_balancers_of(group),
        desired_capacity=_desired_capacity(group),
        members=tuple(_parse_member(entry) for entry in group.get("Instances", [])),
        retains_abandoned=retention.get("TerminateHookAbandon") == "retain",
        return_state=_return_state_of(group),
        suspended=tuple(entry["ProcessName"] for entry in group.get("SuspendedProcesses", [])),
        described_at=_time_of(reply),
    )


def read_return_state(call_auto_scaling: Callable[..., Any], name: str, deadline: Deadline) -> str:
    """Ask about the warm pool alone, for a role that may not describe the whole group."""
    reply = call_auto_scaling("describe_warm_pool", deadline, AutoScalingGroupName=name, MaxRecords=1)
    return _return_state_of(reply)


def _return_state_of(description: dict[str, Any]) -> str:
    pool = description.get("WarmPoolConfiguration", {})
    if not pool.get("InstanceReusePolicy", {}).get("ReuseOnScaleIn"):
        return ""
    return str(pool.get("PoolState", "Stopped"))


def _desired_capacity(group: dict[str, Any]) -> int:
    """It must be in the unit of the members' weights. If they give none for vCPUs or memory, they are counted."""
    instances = group.get("Instances", [])
    is_in_instances = group.get("DesiredCapacityType", "units") == "units"
    has_weights = any(entry.get("WeightedCapacity") for entry in instances)
    if is_in_instances or has_weights:
        return int(group.get("DesiredCapacity", 0))
    return len(instances)


def _balancers_of(group: dict[str, Any]) -> tuple[Balancer, ...]:
    """There are two ways to attach a balancer, and one that is attached may be listed under both."""
    ids = [*group.get("TargetGroupARNs", []), *group.get("LoadBalancerNames", [])]
    for source in group.get("TrafficSources", []):
        if source.get("Type") in ("elb", "elbv2"):
            ids.append(source["Identifier"])
    return tuple(Balancer(balancer_id) for balancer_id in dict.fromkeys(ids))


def _time_of(reply: dict[str, Any]) -> float | None:
    headers = reply.get("ResponseMetadata", {}).get("HTTPHeaders", {})
    date = email.utils.parsedate_tz(headers.get("date", ""))
    return email.utils.mktime_tz(date) if date else None


def _parse_member(entry: dict[str, Any]) -> Member:
    return Member(
        id=entry["InstanceId"],
        state=state_of(entry.get("LifecycleState")),
        is_healthy=entry.get("HealthStatus", "").lower() == "healthy",  # AWS writes it both as Healthy and as HEALTHY.
        weight=int(entry.get("WeightedCapacity") or 1),
    )
