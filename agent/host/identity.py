"""Tells which machine and which process this is, without the network."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path
from typing import NamedTuple

from agent.host.layout import Layout

_ASSET_TAG = "sys/devices/virtual/dmi/id/board_asset_tag"


def read_stripped(path: Path | str) -> str:
    """Return a small file's text without the space around it, or nothing if the file is absent or private."""
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return file.read().strip()
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return ""


def firmware_id(layout: Layout) -> str:
    """Return the instance id on Nitro, and otherwise nothing. Xen's UUID is not used, as a stop may change it."""
    tag = read_stripped(layout.root / _ASSET_TAG) or read_stripped(f"/{_ASSET_TAG}")
    return tag if tag.startswith("i-") else ""


def uptime() -> float:
    """Return the seconds since the boot. Unlike the monotonic clock, they go on through a hibernation."""
    clock = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)
    return time.clock_gettime(clock)


class Stat(NamedTuple):
    """What the agent uses of /proc/PID/stat."""

    state: str
    parent: int
    group: int
    session: int
    started: str  # This is in clock ticks since the boot.
    argv_address: int

    @property
    def has_ended(self) -> bool:
        """A process that has ended stays listed, as a zombie, until its parent reaps it."""
        return self.state in ("Z", "X")

    @property
    def is_in_disk_wait(self) -> bool:
        """Reading such a process's memory could hang, as on a dead NFS mount."""
        return self.state == "D"

    @property
    def is_busy(self) -> bool:
        return self.state == "R" or self.is_in_disk_wait


def stat_of(pid: int) -> Stat | None:
    """Return None if there is no such process, or if /proc hides it."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            line = file.read()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None

    # The fields follow the process's name, which is in brackets and may hold any character.
    _, _, after_name = line.rpartition(b")")
    fields = after_name.decode().split()
    return Stat(
        state=fields[0],
        parent=int(fields[1]),
        group=int(fields[2]),
        session=int(fields[3]),
        started=fields[19],
        argv_address=int(fields[45]),
    )


def all_processes() -> dict[int, Stat]:
    pids = [int(name) for name in os.listdir("/proc") if name.isdecimal()]
    processes = {}
    for pid in pids:
        stat = stat_of(pid)
        if stat:
            processes[pid] = stat
    return processes


def ancestors() -> set[int]:
    """Return the processes that this one descends from, but for init."""
    pids = set()
    pid = os.getppid()
    while pid > 1:
        stat = stat_of(pid)
        if not stat:
            break
        pids.add(pid)
        pid = stat.parent
    return pids


class ProcessId(NamedTuple):
    """A pid with its start time, which tells it from a later process that got the same pid."""

    pid: int
    started: str

    @classmethod
    def of(cls, pid: int) -> ProcessId:
        stat = stat_of(pid)
        return cls(pid, stat.started if stat else "")

    def alive(self) -> bool:
        stat = stat_of(self.pid)
        if stat:
            return not stat.has_ended and stat.started == self.started

        # /proc may hide other users' processes. Signal 0 only asks whether the pid is in use.
        try:
            os.kill(self.pid, 0)
        except PermissionError:
            return True
        except OSError:
            return False
        return True

    def signal(self, number: int) -> None:
        if self.pid == os.getpid() or not self.alive():
            return
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, number)
