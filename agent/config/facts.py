"""Reads what expressions can ask about the instance: `instance.x`, `termination.x` and tag()."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Mapping
from typing import Any

from agent.aws.connection import Aws
from agent.aws.group import read_group_tag, read_membership
from agent.aws.instance import INSTANCE_FACTS, read_notice
from agent.aws.tags import may_tags_be_late, read_tag_when_ready
from agent.deadline import Deadline
from agent.errors import Missing, Transient
from agent.promise import bounds
from agent.retry import retry

# A new instance may get its tags, and its place in its group's list, some seconds after it has started.
LATE_TAG_SECONDS = 20
_LONGEST_PAUSE_SECONDS = 2


def read_instance_fact(aws: Aws, name: str, deadline: Deadline) -> str:
    """Raise KeyError if this instance has no such fact."""
    if name == "group":
        return _read_group_name(aws, deadline)

    identity_facts = aws.instance.identity(deadline.at_most(bounds.IMDS)).facts()
    if name in identity_facts:
        return identity_facts[name]

    # For a fact that the identity document lacks, the table gives a path in IMDS.
    path = INSTANCE_FACTS[name]
    if not path.startswith("/"):
        raise KeyError(name)
    text = aws.imds.text(path.removeprefix("/"), deadline.at_most(bounds.IMDS))
    if text is None:
        raise KeyError(name)

    if name == "hostname":
        # With several domains in the DHCP options, IMDS gives them all after the name.
        return text.partition(" ")[0]
    return text


def read_termination_fact(termination: Mapping[str, Any] | None, name: str, deadline: Deadline) -> Any:
    """Raise KeyError if there is no such fact, as outside a drain."""
    if not termination or name not in ("cause", "seconds_left"):
        raise KeyError(name)
    if name == "cause":
        return termination["cause"]

    seconds_to_cut_off = math.inf
    if termination["until"]:
        seconds_to_cut_off = termination["until"] - time.time()
    return max(0, int(min(deadline.remaining(), seconds_to_cut_off)))


def read_tag(aws: Aws, key: str, deadline: Deadline, *, wait: Deadline, has_default: bool) -> str:
    """Raise Missing if the tag has not come by the end of `wait`."""
    message = f'the instance has no tag "{key}"'
    hint = "set it in the launch template or the group, or add default="

    def attempt() -> str:
        tags = read_tag_when_ready(aws, key, deadline)
        if key in tags.wanted:
            return tags.wanted[key]
        if wait.stopped():
            raise Missing("not_found", message, hint)
        if has_default and not may_tags_be_late(aws, tags, deadline.at_most(bounds.IMDS)):
            raise Missing("not_found", message, hint)
        raise Transient("not_found", message, hint)

    return retry(attempt, deadline.at_most(bounds.IMDS), longest=_LONGEST_PAUSE_SECONDS)


def _read_group_name(aws: Aws, deadline: Deadline) -> str:
    """Read it from the instance's tag, or else ask Auto Scaling. Either can be late."""
    wait = deadline.at_most(LATE_TAG_SECONDS)

    def attempt() -> str:
        tag = read_group_tag(aws, deadline)
        if tag:
            return tag

        call_auto_scaling = functools.partial(aws.call_patiently, "autoscaling", region=aws.own_region(deadline))
        membership = read_membership(call_auto_scaling, aws.instance.identity(deadline).id, deadline)
        if membership.group:
            return membership.group

        if wait.stopped():
            raise KeyError("group")
        # IMDS has a target state only for a member of a group, so that shows whether waiting can help.
        target_state, _ = read_notice(aws.imds, deadline.at_most(bounds.IMDS), with_spot=False)
        if not target_state:
            raise KeyError("group")
        raise Transient("not_found", "the group does not list this instance yet")

    return retry(attempt, deadline.at_most(bounds.IMDS), longest=_LONGEST_PAUSE_SECONDS)
