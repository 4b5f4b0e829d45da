"""cloud-init's log. It may be off, or reworded: a line can add a failure or explain one, but no line is required."""

from __future__ import annotations

import calendar
import re
import time
from collections.abc import Iterator
from typing import NamedTuple

_ENTRY_START = re.compile(r"(?m)^(\d{4})-(\d\d)-(\d\d) (\d\d):(\d\d):(\d\d),(\d{3}) - [\w.]+\[([A-Z]+)\]: ")
_SCRIPT_EXIT = re.compile(r"Command: \['[^'\n]*/scripts/(?:([\w-]+)/)?([^/'\n]+)'\]\nExit code: (\S+)\nReason: (.*)")
_WARNING_LEVELS = ("WARNING", "ERROR", "CRITICAL")


class LogEntry(NamedTuple):
    level: str
    text: str
    is_from_this_boot: bool

    @property
    def is_warning(self) -> bool:
        return self.level in _WARNING_LEVELS


class ScriptExit(NamedTuple):
    script: str
    module: str
    status: int | None  # None if it could not be started.
    reason: str
    is_from_this_boot: bool


def entries_between(log: str, *, since: float, booted_at: float, now: float) -> Iterator[LogEntry]:
    """The image's builder may have left its own log, so only the entries of this span count."""
    starts = list(_ENTRY_START.finditer(log))
    ends = [start.start() for start in starts[1:]] + [len(log)]
    for start, end in zip(starts, ends):
        times = [at for at in _possible_times(start) if since <= at <= now]
        if times:
            yield LogEntry(start[8], log[start.end() : end].rstrip(), times[0] >= booted_at)


def script_exit_in(entry: LogEntry) -> ScriptExit | None:
    """cloud-init logs how a script ended only if that was badly."""
    found = _SCRIPT_EXIT.search(entry.text)
    if not found:
        return None
    folder, script, code, reason = found.groups()
    module = f"scripts_{folder or 'user'}".replace("-", "_")
    status = int(code) if code.removeprefix("-").isdecimal() else None
    return ScriptExit(script, module, status, reason, entry.is_from_this_boot)


def _possible_times(start: re.Match[str]) -> tuple[float, ...]:
    """Newer releases write UTC, and older ones local time. Neither says which."""
    year, month, day, hour, minute, second, milliseconds = map(int, start.groups()[:7])
    fields = (year, month, day, hour, minute, second, 0, 0, -1)
    try:
        return calendar.timegm(fields) + milliseconds / 1000, time.mktime(fields) + milliseconds / 1000
    except (ValueError, OverflowError):
        return ()
