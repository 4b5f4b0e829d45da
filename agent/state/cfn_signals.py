"""What a script has told the stack by itself. AWS's cfn-signal and ours both log it first, in the same words."""

from __future__ import annotations

import re
import time
from typing import Callable, NamedTuple

from agent.host.cloud_init import tail
from agent.host.layout import Layout
from agent.promise.record import Record

WORDS = "Signaling resource {} in stack {} with unique ID {} and status {}"
NOT_SENT = "That signal was not sent"
_LINE = re.compile(
    r"(?m)^(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d),\d{3} \[\w+\] "
    + WORDS.format("(.*)", "(.*)", "(.*)", "(SUCCESS|FAILURE)")
    + rf"$(?!\n.*{NOT_SENT})"
)


class Sent(NamedTuple):
    resource: str
    stack: str
    sender: str
    status: str

    def is_to(self, stack: str, resource: str) -> bool:
        """Either may name the stack by its ARN."""
        return resource == self.resource and _name(stack) == _name(self.stack)


def logged(layout: Layout) -> list[tuple[float, Sent]]:
    """Each with its time, which is off if its sender had a time zone of its own."""
    found = []
    for stamp, *fields in _LINE.findall(tail(layout.cfn_log, 1 << 20).decode("utf-8", "replace")):
        found.append((time.mktime(time.strptime(stamp, "%Y-%m-%d %H:%M:%S")), Sent(*fields)))
    return found


def sent_by_userdata(layout: Layout, launch: Record, ask_id: Callable[[], str]) -> list[Sent]:
    """Not those that the image's builder sent. The record has no id until IMDS has answered."""
    booted_at = launch.started_at - launch.uptime
    return [sent for at, sent in logged(layout) if at >= booted_at or sent.sender == (launch.instance_id or ask_id())]


def _name(stack: str) -> str:
    return stack.split("/")[1] if "/" in stack else stack
