"""Compares each time that AWS waits with the time that a launch may take."""

from __future__ import annotations

import math

from agent.config.problems import Position
from agent.durations import MINUTE, show_duration
from agent.tools.wiring.findings import Findings
from agent.tools.wiring.launch import Launch

# AWS's timers also run while the instance starts, which is before the deadline begins.
START_SECONDS = 2 * MINUTE
_ADVISED_MARGIN = 5 * MINUTE


def advised_seconds(launch: Launch) -> int:
    """Return a wait that is long enough, in whole minutes."""
    seconds = (launch.deadline() or 0) + _ADVISED_MARGIN
    return math.ceil(seconds / MINUTE) * MINUTE


def check_timeout(
    what: str, seconds: float | None, position: Position, launch: Launch, findings: Findings, *, harm: str, fix: str
) -> None:
    """A short one is only a warning, as a boot that is quick enough still works."""
    deadline = launch.deadline()
    if seconds is None:
        findings.not_checked(position, f"{what} against the deadline, as its value is not known here")
        return
    if deadline is None:
        findings.not_checked(position, f"{what}, as the value of the deadline is not known here")
        return
    if seconds >= deadline + START_SECONDS:
        return

    limit = f"the deadline of {show_duration(deadline)}"
    if not launch.is_config_known and not launch.options.deadline:
        limit += " (unless the config sets another)"
    message = (
        f"{what} is {show_duration(seconds)}, too short for the instance's start and {limit}, "
        f"so {harm}: {fix}, or give `run` a shorter --deadline"
    )
    findings.warn(position, what, message)
