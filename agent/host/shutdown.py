"""Whether the system is going down, and whether it will come back."""

from __future__ import annotations

import contextlib
import re
import time
from enum import Enum

from agent.deadline import Deadline
from agent.errors import AgentError
from agent.host import process, systemd
from agent.host.durable import write_file
from agent.host.identity import read_word
from agent.host.layout import Layout

HOLD_UNIT = "bootstrap-agent-hold.service"
NEAR_SECONDS = 300  # A shutdown that is further off is not part of the launch.
_LOGIND = ("org.freedesktop.login1", "/org/freedesktop/login1", "org.freedesktop.login1.Manager")


class Shutdown(Enum):
    REBOOT = "reboot"
    POWER_OFF = "poweroff"


def arm_hold() -> None:
    """From now on, a shutdown stops the hold unit first, and so waits for `bootstrap-agent _hold`."""
    # The unit is ordered after cloud-init so that it is stopped before it. Its start must not wait for that.
    systemd.systemctl("start", "--job-mode=ignore-dependencies", HOLD_UNIT, seconds=10)


def announce(layout: Layout, shutdown: Shutdown) -> None:
    write_file(layout.runtime / "shutdown", shutdown.value.encode(), sync=False)


def announced(layout: Layout) -> Shutdown | None:
    """The shutdown that the hold unit is holding up. This is cheap enough to poll."""
    word = read_word(layout.runtime / "shutdown")
    return Shutdown(word) if word else None


def begun(layout: Layout) -> Shutdown | None:
    if shutdown := announced(layout):
        return shutdown
    if not systemd.is_stopping():
        return None
    jobs = systemd.systemctl("list-jobs", "--no-legend", "--full", seconds=5).stdout
    return Shutdown.POWER_OFF if re.search(r"\b(poweroff|halt)\.target +start", jobs) else Shutdown.REBOOT


def scheduled(layout: Layout) -> Shutdown | None:
    """One that is due soon, from `power_state` or from a command such as `shutdown -r +1`."""
    schedule = read_word(layout.root / "run/systemd/shutdown/scheduled")
    due = re.search(r"(?m)^USEC=(\d+)", schedule)
    mode = re.search(r"(?m)^MODE=(\S+)", schedule)
    if not (due and mode) or mode[1].startswith("dry-") or int(due[1]) / 1e6 - time.time() > NEAR_SECONDS:
        return None
    return Shutdown.POWER_OFF if mode[1] in ("poweroff", "halt") else Shutdown.REBOOT


def is_delayed() -> bool:
    """Whether `reboot` has returned, and logind waits for a program such as unattended-upgrades to let it begin."""
    argv = ["busctl", "--auto-start=no", "call", *_LOGIND[:2], "org.freedesktop.DBus.Properties", "Get", "ss"]
    with contextlib.suppress(AgentError, OSError):
        return "true" in process.read([*argv, _LOGIND[2], "PreparingForShutdown"], Deadline(5)).stdout
    return False
