"""Tells whether the system is going down, and whether it will come back."""

from __future__ import annotations

import re
import time
from enum import Enum

from agent.deadline import Deadline
from agent.errors import AgentError, Stopped
from agent.host import process, systemd
from agent.host.durable import write_file
from agent.host.identity import read_stripped
from agent.host.layout import Layout

NEAR_SECONDS = 300  # A shutdown that is further off is not part of the launch.
_ASK_SECONDS = 5
_MICROSECONDS_PER_SECOND = 1e6
_ASK_LOGIND = (
    "busctl",
    "--auto-start=no",
    "call",
    "org.freedesktop.login1",
    "/org/freedesktop/login1",
    "org.freedesktop.DBus.Properties",
    "Get",
    "ss",
    "org.freedesktop.login1.Manager",
    "PreparingForShutdown",
)


class Shutdown(Enum):
    REBOOT = "reboot"
    POWER_OFF = "poweroff"


def going_down() -> Stopped:
    """The engine suspends the run for any error during a reboot, and the next boot goes on with the same step."""
    return Stopped("terminated", "the system is going down")


def announce(layout: Layout, shutdown: Shutdown) -> None:
    write_file(layout.runtime / "shutdown", shutdown.value.encode(), sync=False)


def announced(layout: Layout) -> Shutdown | None:
    """Return the shutdown that the hold unit is holding up. This is cheap enough to poll."""
    word = read_stripped(layout.runtime / "shutdown")
    return Shutdown(word) if word else None


def begun(layout: Layout) -> Shutdown | None:
    """Return the shutdown that is under way, if there is one."""
    shutdown = announced(layout)
    if shutdown:
        return shutdown
    if not systemd.is_stopping():
        return None

    jobs = systemd.systemctl("list-jobs", "--no-legend", "--full", seconds=_ASK_SECONDS).stdout
    if re.search(r"\b(poweroff|halt)\.target +start", jobs):
        return Shutdown.POWER_OFF
    return Shutdown.REBOOT


def scheduled(layout: Layout) -> Shutdown | None:
    """Return a shutdown that is due soon, from `power_state` or from a command such as `shutdown -r +1`."""
    schedule = read_stripped(layout.root / "run/systemd/shutdown/scheduled")
    due_match = re.search(r"(?m)^USEC=(\d+)", schedule)
    mode_match = re.search(r"(?m)^MODE=(\S+)", schedule)
    if not due_match or not mode_match:
        return None

    mode = mode_match[1]
    seconds_away = int(due_match[1]) / _MICROSECONDS_PER_SECOND - time.time()
    if mode.startswith("dry-") or seconds_away > NEAR_SECONDS:
        return None
    if mode in ("poweroff", "halt"):
        return Shutdown.POWER_OFF
    return Shutdown.REBOOT


def is_delayed() -> bool:
    """Return whether logind is holding up a shutdown, for a program such as unattended-upgrades.

    `reboot` has returned by then, but systemd is not yet stopping.
    """
    try:
        answer = process.read(_ASK_LOGIND, Deadline(_ASK_SECONDS))
    except (AgentError, OSError):
        return False
    return "true" in answer.stdout
