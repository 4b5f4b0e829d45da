"""The two ways to learn the instance's Auto Scaling group: its tag, and the group's own list. Either can be late."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

from agent.aws.connection import Aws
from agent.aws.tags import GROUP_TAG, read_imds_tags
from agent.deadline import Deadline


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
