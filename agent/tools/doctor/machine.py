"""Checks of the machine itself: the agent's systemd units, and room on the disks."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from agent.host import files, systemd
from agent.host.layout import Layout
from agent.state.store import RESERVED_BYTES
from agent.tools.doctor.findings import FAILED, OK, SKIPPED, WARNING, Finding

MIB = 1024 * 1024
LOW_BYTES = 100 * MIB
_INSTALL = "run: sudo bootstrap-agent install"


def check_units(layout: Layout) -> Iterator[Finding]:
    if layout.moved:
        yield Finding(SKIPPED, "BOOTSTRAP_AGENT_ROOT is set, so no units are used")
        return

    are_installed = True
    for unit, wanted_text in systemd.wanted_units().items():
        problem = _unit_file_problem(unit, wanted_text)
        if problem:
            are_installed = False
            yield problem

    if not systemd.is_running():
        yield Finding(WARNING, "systemd is not running, so nothing resumes a run after a reboot", "boot with systemd")
    elif are_installed and not systemd.resumes_at_boot():
        yield Finding(WARNING, f"{systemd.BOOT_UNIT} is not enabled", _INSTALL)
    elif _has_failed(systemd.BOOT_UNIT):
        yield Finding(FAILED, f"{systemd.BOOT_UNIT} has failed", f"read: journalctl -u {systemd.BOOT_UNIT}")
    elif are_installed:
        yield Finding(OK, "installed and enabled")


def _unit_file_problem(unit: Path, wanted_text: bytes) -> Finding | None:
    if not os.path.lexists(unit):
        return Finding(WARNING, f"{unit} is missing", _INSTALL)
    if os.path.realpath(unit) == os.devnull:
        return Finding(FAILED, f"{unit.name} is masked", f"run: sudo systemctl unmask {unit.name}")
    if unit.read_bytes() != wanted_text:
        return Finding(WARNING, f"{unit} was edited, or is from another version or place", _INSTALL)
    return None


def _has_failed(unit: str) -> bool:
    return systemd.systemctl("is-failed", unit, seconds=5).status == 0


def check_disk(layout: Layout) -> Iterator[Finding]:
    # Each filesystem is checked once, under the last of these paths that is on it.
    path_by_device = {}
    for path in (layout.runtime, layout.logs, layout.state):
        device = files.nearest_directory(path).stat().st_dev
        path_by_device[device] = path

    for path in path_by_device.values():
        # The runtime folder is in memory, and needs little room.
        yield _check_filesystem(path, needs_little=path == layout.runtime)


def _check_filesystem(path: Path, needs_little: bool) -> Finding:
    disk = os.statvfs(files.nearest_directory(path))
    if disk.f_flag & os.ST_RDONLY:
        return Finding(FAILED, f"{path} is on a read-only filesystem", "look in dmesg for the cause")
    counts_inodes = disk.f_files > 0
    if counts_inodes and not disk.f_ffree:
        return Finding(FAILED, f"no inodes are left for {path}", "delete some small files")

    # Root may also use the blocks that are kept back from other users.
    free_blocks = disk.f_bfree if os.geteuid() == 0 else disk.f_bavail
    free_bytes = free_blocks * disk.f_frsize
    detail = f"{free_bytes // MIB:,} MiB free for {path}"
    fix = "free some space, or give the instance a larger volume"
    if free_bytes < 2 * RESERVED_BYTES:
        return Finding(FAILED, f"{detail}: a run cannot store its state", fix)
    if free_bytes < LOW_BYTES and not needs_little:
        return Finding(WARNING, detail, fix)
    return Finding(OK, detail)
