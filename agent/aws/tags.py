"""The instance's tags: from IMDS where the launch template shows them there, else from the EC2 API."""

from __future__ import annotations

import re

from agent.aws.connection import Aws
from agent.deadline import Deadline
from agent.errors import AgentError

GROUP_TAG = "aws:autoscaling:groupName"
_KEY_IN_IMDS = re.compile(r"[A-Za-z0-9+=.,_:@-]+")


def read_tags(aws: Aws, keys: list[str], deadline: Deadline) -> dict[str, str]:
    """Those of these tags that the instance has now. One attempt."""
    found = read_imds_tags(aws, keys, deadline)
    if found is not None:
        return found
    filters = [{"Name": "resource-id", "Values": [aws.instance.identity(deadline).id]}]
    reply = aws.call("ec2", "describe_tags", deadline, region=aws.own_region(deadline), Filters=filters)
    return {tag["Key"]: tag.get("Value", "") for tag in reply.get("Tags", []) if tag["Key"] in keys}


def read_imds_tags(aws: Aws, keys: list[str], deadline: Deadline) -> dict[str, str] | None:
    """None where IMDS cannot tell."""
    brief = deadline.at_most(3)
    try:
        listed = aws.imds.text("tags/instance", brief, quiet=True)
        if listed is None or not all(map(_KEY_IN_IMDS.fullmatch, keys)):
            return None
        present = [key for key in keys if key in listed.splitlines()]
        values = {key: aws.imds.text(f"tags/instance/{key}", brief, quiet=True) for key in present}
    except AgentError:
        return None
    return {key: value for key, value in values.items() if value is not None}
