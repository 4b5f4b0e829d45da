"""Reads the instance's tags: from IMDS if the launch template shows them there, and otherwise from the EC2 API."""

from __future__ import annotations

import re
import time
from typing import NamedTuple

from agent.aws.connection import Aws
from agent.deadline import Deadline
from agent.errors import AgentError

GROUP_TAG = "aws:autoscaling:groupName"
NEW_INSTANCE_SECONDS = 600
IMDS_SECONDS = 3
_KEY_IN_IMDS = re.compile(r"[A-Za-z0-9+=.,_:@-]+")


class Tags(NamedTuple):
    """The keys of all the instance's tags, and the values of those that were asked for."""

    all_keys: list[str]
    wanted: dict[str, str]


def read_tags(aws: Aws, keys: list[str], deadline: Deadline) -> dict[str, str]:
    """Return those of these tags that the instance has now, in one attempt."""
    tags = _from_imds(aws, keys, deadline) or _from_api(aws, keys, deadline)
    return tags.wanted


def read_imds_tags(aws: Aws, keys: list[str], deadline: Deadline) -> dict[str, str] | None:
    """Return those of these tags that IMDS shows, or None if it cannot tell."""
    tags = _from_imds(aws, keys, deadline)
    return tags.wanted if tags else None


def read_tag_when_ready(aws: Aws, key: str, deadline: Deadline) -> Tags:
    """Make one attempt for a config's lookup. It waits for a role that is late."""
    tags = _from_imds(aws, [key], deadline)
    if tags:
        return tags

    try:
        aws.await_role(deadline)
        # IMDS may only have been down, and it needs no permission.
        return _from_imds(aws, [key], deadline) or _from_api(aws, [key], deadline)
    except AgentError as error:
        error.hint = "enable InstanceMetadataTags in the launch template, or give the role ec2:DescribeTags"
        raise


def may_tags_be_late(aws: Aws, tags: Tags, deadline: Deadline) -> bool:
    """Tell whether tags may still arrive. EC2 adds all the user's tags at once, so if one is there, all are."""
    has_user_tag = any(not key.startswith("aws:") for key in tags.all_keys)
    if has_user_tag:
        return False
    started_at = aws.instance.identity(deadline).pending_time
    return started_at is None or time.time() - started_at < NEW_INSTANCE_SECONDS


def _from_api(aws: Aws, keys: list[str], deadline: Deadline) -> Tags:
    instance_id = aws.instance.identity(deadline).id
    filters = [{"Name": "resource-id", "Values": [instance_id]}]
    reply = aws.call("ec2", "describe_tags", deadline, region=aws.own_region(deadline), Filters=filters)
    values = {tag["Key"]: tag.get("Value", "") for tag in reply.get("Tags", [])}
    wanted = {key: value for key, value in values.items() if key in keys}
    return Tags(list(values), wanted)


def _from_imds(aws: Aws, keys: list[str], deadline: Deadline) -> Tags | None:
    try:
        return _ask_imds(aws, keys, deadline.at_most(IMDS_SECONDS))
    except AgentError:
        return None


def _ask_imds(aws: Aws, keys: list[str], deadline: Deadline) -> Tags | None:
    listing = aws.imds.text("tags/instance", deadline, quiet=True)
    can_show_every_key = all(_KEY_IN_IMDS.fullmatch(key) for key in keys)
    if listing is None or not can_show_every_key:
        return None

    all_keys = listing.splitlines()
    wanted = {}
    for key in keys:
        if key not in all_keys:
            continue
        value = aws.imds.text(f"tags/instance/{key}", deadline, quiet=True)
        if value is not None:
            wanted[key] = value
    return Tags(all_keys, wanted)
