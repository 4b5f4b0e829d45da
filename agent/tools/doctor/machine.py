"""Checks of the machine itself."""

from __future__ import annotations

import os
from collections.abc import Iterator

from agent.host import files, systemd
from agent.host.layout import Layout
from agent.state.store import RESERVED_BYTES
from agent.tools.doctor.findings import FAILED, OK, SKIPPED, WARNING, Finding

LOW_BYTES = 100 << 20
_INSTALL = "run: sudo bootstrap-agent install"


def check_units(layout: Layout) -> Iterator[Finding]:
    if layout.moved:
        yield Finding(SKIPPED, "BOOTSTRAP_AGENT_ROOT is set, so no units are used")
        return
    wrong = False
    for unit, text in systemd.wanted_units().items():
        if not os.path.lexists(unit):
            yield Finding(WARNING, f"{unit} is missing", _INSTALL)
        elif os.path.realpath(unit) == os.devnull:
            yield Finding(FAILED, f"{unit.name} is masked", f"run: sudo systemctl unmask {unit.name}")
        elif unit.read_bytes() != text:
            yield Finding(WARNING, f"{unit} was edited, or is from another version or place", _INSTALL)
        else:
            continue
        wrong = True
    if not systemd.is_running():
        yield Finding(WARNING, "systemd is not running, so nothing resumes a run after a reboot", "boot with systemd")
    elif not wrong and not systemd.resumes_at_boot():
        yield Finding(WARNING, f"{systemd.BOOT_UNIT} is not enabled", _INSTALL)
    elif systemd.systemctl("is-failed", systemd.BOOT_UNIT, seconds=5).status == 0:
        yield Finding(FAILED, f"{systemd.BOOT_UNIT} has failed", f"read: journalctl -u {systemd.BOOT_UNIT}")
    elif not wrong:
        yield Finding(OK, "installed and enabled")


def check_disk(layout: Layout) -> Iterator[Finding]:
    places = {files.nearest_directory(path).stat().st_dev: path for path in (layout.runtime, layout.logs, layout.state)}
    for path in places.values():
        disk = os.statvfs(files.nearest_directory(path))
        free = (disk.f_bfree if os.geteuid() == 0 else disk.f_bavail) * disk.f_frsize
        room, more = f"{free >> 20:,} MiB free for {path}", "free some space, or give the instance a larger volume"
        if disk.f_flag & os.ST_RDONLY:
            yield Finding(FAILED, f"{path} is on a read-only filesystem", "look in dmesg for the cause")
        elif disk.f_files and not disk.f_ffree:
            yield Finding(FAILED, f"no inodes are left for {path}", "delete some small files")
        elif free < 2 * RESERVED_BYTES:
            yield Finding(FAILED, f"{room}: a run cannot store its state", more)
        elif free < LOW_BYTES and path != layout.runtime:  # that is memory, and needs little
            yield Finding(WARNING, room, more)
        else:
            yield Finding(OK, room)
