"""Which machine, boot and process this is, without the network."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from agent.host.layout import Layout


def _read(path: Path | str) -> str:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return file.read().strip()
    except OSError:
        return ""


def firmware_id(layout: Layout) -> str:
    """The instance id on Nitro. Xen's UUID is not used, as a stop may change it."""
    tag = "sys/devices/virtual/dmi/id/board_asset_tag"
    found = _read(layout.root / tag) or _read(f"/{tag}")
    return found if found.startswith("i-") else ""


def boot_id(layout: Layout) -> str:
    """Changes at each boot. A moved root has also booted anew when its run directory was emptied."""
    kernel = _read("/proc/sys/kernel/random/boot_id")
    return f"{kernel}/{_read(layout.runtime / 'boot')}" if layout.moved else kernel


class ProcessId(NamedTuple):
    """A pid with its start time, which tells it from a later process that got the same pid."""

    pid: int
    started: str

    @classmethod
    def of(cls, pid: int) -> ProcessId:
        fields = _stat(pid)
        return cls(pid, fields[19] if fields else "")

    def alive(self) -> bool:
        if fields := _stat(self.pid):
            return fields[0] not in "ZX" and fields[19] == self.started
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


def _stat(pid: int) -> list[str]:
    return _read(f"/proc/{pid}/stat").rpartition(")")[2].split()
