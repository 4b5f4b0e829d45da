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
    + rf"$(\n.*{NOT_SENT})?"
)
_INSTANCE_ID = re.compile("i-[0-9a-f]{8,17}")
_BETWEEN_ZONES = 26 * 3600  # the most that two time zones differ by


class Sent(NamedTuple):
    resource: str
    stack: str
    sender: str
    status: str
    was_refused: bool = False  # the stack has not heard it, but it is still the script's word on how it went

    def is_to(self, stack: str, resource: str) -> bool:
        """Either may name the stack by its ARN."""
        return resource == self.resource and _name(stack) == _name(self.stack)


def logged(layout: Layout) -> list[tuple[float, Sent]]:
    """Each with its time, which is off if its sender had a time zone of its own."""
    found, text = [], tail(layout.cfn_log, 1 << 20).decode("utf-8", "replace")
    for stamp, resource, stack, sender, status, not_sent in _LINE.findall(text):
        at = time.mktime(time.strptime(stamp, "%Y-%m-%d %H:%M:%S"))
        found.append((at, Sent(resource, stack, sender, status, bool(not_sent))))
    return found


def sent_by_userdata(layout: Layout, launch: Record, ask_id: Callable[[], str]) -> list[Sent]:
    """Not those that the image's builder sent. A line's time has no zone, so its sender is the better witness."""
    booted_at = launch.started_at - launch.uptime

    def is_ours(at: float, sent: Sent) -> bool:
        if booted_at <= at <= time.time():
            return True
        if sent.sender == (launch.instance_id or ask_id()):  # the record has no id until IMDS has answered
            return True
        if _INSTANCE_ID.fullmatch(sent.sender):
            return False
        return at >= booted_at - _BETWEEN_ZONES and layout.cfn_log.stat().st_mtime >= booted_at

    return [sent for at, sent in logged(layout) if is_ours(at, sent)]


def _name(stack: str) -> str:
    return stack.split("/")[1] if "/" in stack else stack
