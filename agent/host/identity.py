"""Which machine, boot and process this is, without the network."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from agent.host.layout import Layout


def read_word(path: Path | str) -> str:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return file.read().strip()
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return ""


def firmware_id(layout: Layout) -> str:
    """The instance id on Nitro. Xen's UUID is not used, as a stop may change it."""
    tag = "sys/devices/virtual/dmi/id/board_asset_tag"
    found = read_word(layout.root / tag) or read_word(f"/{tag}")
    return found if found.startswith("i-") else ""


class Stat(NamedTuple):
    """What the agent uses of /proc/PID/stat."""

    state: str
    parent: int
    group: int
    session: int
    started: str  # in clock ticks since the boot
    argv_address: int


def stat_of(pid: int) -> Stat | None:
    """None if there is no such process, or /proc hides it."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].decode().split()  # the name before it may hold anything
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None
    return Stat(fields[0], int(fields[1]), int(fields[2]), int(fields[3]), fields[19], int(fields[45]))


def all_processes() -> dict[int, Stat]:
    pids = [int(name) for name in os.listdir("/proc") if name.isdecimal()]
    return {pid: stat for pid in pids if (stat := stat_of(pid))}


def ancestors() -> set[int]:
    """The processes that this one descends from."""
    found = set()
    pid = os.getppid()
    while pid > 1 and (stat := stat_of(pid)):
        found.add(pid)
        pid = stat.parent
    return found


class ProcessId(NamedTuple):
    """A pid with its start time, which tells it from a later process that got the same pid."""

    pid: int
    started: str

    @classmethod
    def of(cls, pid: int) -> ProcessId:
        stat = stat_of(pid)
        return cls(pid, stat.started if stat else "")

    def alive(self) -> bool:
        if stat := stat_of(self.pid):
            return stat.state not in "ZX" and stat.started == self.started
        try:  # /proc may hide other users' processes
            os.kill(self.pid, 0)
        except OSError as error:
            return isinstance(error, PermissionError)
        return True

    def signal(self, number: int) -> None:
        if self.pid != os.getpid() and self.alive():
            try:  # noqa: SIM105  (`status` imports this module, and contextlib is slow to load)
                os.kill(self.pid, number)
            except ProcessLookupError:
                pass
