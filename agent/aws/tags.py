"""The instance's tags: from IMDS where the launch template shows them there, else from the EC2 API."""

from __future__ import annotations

import re
import time
from typing import NamedTuple

from agent.aws.connection import Aws
from agent.deadline import Deadline
from agent.errors import AgentError

GROUP_TAG = "aws:autoscaling:groupName"
NEW_INSTANCE_SECONDS = 600
_KEY_IN_IMDS = re.compile(r"[A-Za-z0-9+=.,_:@-]+")


class Tags(NamedTuple):
    """What one look at the tags showed."""

    all_keys: list[str]
    wanted: dict[str, str]


def read_tags(aws: Aws, keys: list[str], deadline: Deadline) -> dict[str, str]:
    """Those of these tags that the instance has now. One attempt."""
    tags = _from_imds(aws, keys, deadline) or _from_api(aws, keys, deadline)
    return tags.wanted


def read_imds_tags(aws: Aws, keys: list[str], deadline: Deadline) -> dict[str, str] | None:
    """None where IMDS cannot tell."""
    tags = _from_imds(aws, keys, deadline)
    return tags.wanted if tags else None


def look_for_tag(aws: Aws, key: str, deadline: Deadline) -> Tags:
    """One attempt, for a config's lookup. It waits for a role that is late."""
    if tags := _from_imds(aws, [key], deadline):
        return tags
    try:
        aws.await_role(deadline)
        # IMDS may only have been down, and it needs no permission.
        return _from_imds(aws, [key], deadline) or _from_api(aws, [key], deadline)
    except AgentError as error:
        error.hint = "enable InstanceMetadataTags in the launch template, or give the role ec2:DescribeTags"
        raise


def may_be_on_their_way(aws: Aws, tags: Tags, deadline: Deadline) -> bool:
    """A launch puts its owner's tags on together, so any one of them shows that the rest have come."""
    if any(not key.startswith("aws:") for key in tags.all_keys):
        return False
    started_at = aws.instance.identity(deadline).pending_time
    return started_at is None or time.time() - started_at < NEW_INSTANCE_SECONDS


def _from_api(aws: Aws, keys: list[str], deadline: Deadline) -> Tags:
    filters = [{"Name": "resource-id", "Values": [aws.instance.identity(deadline).id]}]
    reply = aws.call("ec2", "describe_tags", deadline, region=aws.own_region(deadline), Filters=filters)
    values = {tag["Key"]: tag.get("Value", "") for tag in reply.get("Tags", [])}
    return Tags(list(values), {key: value for key, value in values.items() if key in keys})


def _from_imds(aws: Aws, keys: list[str], deadline: Deadline) -> Tags | None:
    brief = deadline.at_most(3)
    try:
        listed = aws.imds.text("tags/instance", brief, quiet=True)
        if listed is None or not all(map(_KEY_IN_IMDS.fullmatch, keys)):
            return None
        all_keys = listed.splitlines()
        values = {key: aws.imds.text(f"tags/instance/{key}", brief, quiet=True) for key in keys if key in all_keys}
    except AgentError:
        return None
    return Tags(all_keys, {key: value for key, value in values.items() if value is not None})
