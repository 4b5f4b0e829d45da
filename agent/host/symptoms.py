"""Gathers what the machine shows after a failure: its units, the kernel's complaints, its disks and its memory."""

from __future__ import annotations

import contextlib
import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from agent.deadline import Deadline
from agent.errors import AgentError
from agent.host import files, process
from agent.host.cloud_init import CloudInit, tail
from agent.host.layout import Layout
from agent.host.mount_table import mounted
from agent.host.units_state import UnitState, journal_command, parse_show, show_command
from agent.redaction import SECRETS

MOST_UNITS = 12
JOURNAL_LINES = 100
MOST_FILES = 20
FILE_BYTES = 128 << 10
# This much of cloud-init's log is searched for secrets that `set -x` showed, as the end of the log may use them.
TRACED_BYTES = 4 << 20
# A disk is full when what is free is less than both of these.
FULL_BYTES = 64 << 20
FULL_SHARE = 0.02

_MEBIBYTE = 1 << 20
_MICROSECONDS_PER_SECOND = 1e6
_LONGEST_UTF8_CHARACTER = 4
_KERNEL_LOG_BYTES = 4 << 20
_KERNEL_RECORD_BYTES = 8192
_MOST_KERNEL_LINES = 20
_KERNEL_TROUBLE = re.compile(r"[Oo]ut of memory|oom-kill|segfault at|I/O error|Remounting filesystem read-only")
# A record has its priority, its number and its time in microseconds, and then its text.
_KERNEL_RECORD = r"(?m)^\d+,\d+,(\d+),[^;]*;(.*)$"
_MEMORY_LINE = r"(?m)^(?:MemTotal|MemAvailable|SwapTotal|SwapFree):.*"
_UNIT_PROPERTIES = (
    "Type",
    "ActiveState",
    "SubState",
    "Result",
    "NRestarts",
    "ExecMainStatus",
    "StateChangeTimestampMonotonic",
)
# Units whose names begin like this change their state in every boot.
_ALWAYS_BUSY = ("bootstrap-agent", "cloud-", "systemd-", "getty", "serial-getty", "user", "modprobe", "dbus")
# Other filesystems are not measured, as a network mount may hang.
_LOCAL_FILESYSTEMS = {"ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "zfs", "overlay", "tmpfs"}


class Symptom(NamedTuple):
    title: str
    text: str
    is_clue: bool = False  # A clue probably bears on the failure.


def of_machine(layout: Layout, since: float) -> Iterator[Symptom]:
    """Describe the kernel, the disks and the memory. `since` is a monotonic time.

    These symptoms hold nothing that a program has printed.
    """
    complaints = _kernel_complaints(layout, since)
    if complaints:
        yield Symptom("the kernel", "\n".join(complaints), is_clue=True)

    yield from _of_disks()

    memory = re.findall(_MEMORY_LINE, Path("/proc/meminfo").read_text())
    yield Symptom("memory", "\n".join(memory))


def of_units(since: float, deadline: Deadline) -> Iterator[Symptom]:
    """Describe each unit that has failed, or has changed since then, whoever started it. The dead come first."""
    command = show_command(["*.service", "*.mount"], _UNIT_PROPERTIES, with_inactive=False)
    shown = process.read(command, deadline).stdout
    units = [UnitState(**properties) for properties in parse_show(shown) if "Id" in properties]

    notable = [unit for unit in units if _has_changed(unit, since) or unit.ActiveState == "failed"]
    notable.sort(key=lambda unit: (_has_crashed(unit), _is_dead(unit), _changed_at(unit)), reverse=True)

    for unit in notable[:MOST_UNITS]:
        journal = process.read(journal_command(f"--unit={unit.Id}", JOURNAL_LINES), deadline).stdout
        is_clue = _has_changed(unit, since) and _is_dead(unit)
        yield Symptom(_describe_unit(unit), _last_whole_lines(journal), is_clue)


def of_logs(layout: Layout, patterns: Sequence[str]) -> Iterator[Symptom]:
    """Give the end of cloud-init's output, and of the newest files that match the patterns."""
    cloud_init = CloudInit(layout)
    SECRETS.hide_traced(tail(cloud_init.output_log, TRACED_BYTES))
    output = cloud_init.last_output()
    if output:
        yield Symptom("cloud-init's output", output.decode("utf-8", "replace"))

    for path in _newest_files(patterns):
        data = _end_of_file(path)
        SECRETS.hide_traced(data)
        yield Symptom(path, _last_whole_lines(data.decode("utf-8", "replace")))


def _newest_files(patterns: Sequence[str]) -> list[str]:
    paths: set[str] = set()
    for pattern in patterns:
        paths.update(path for path in glob.glob(pattern) if os.path.isfile(path))
    return sorted(paths, key=os.path.getmtime, reverse=True)[:MOST_FILES]


def _end_of_file(path: str) -> bytes:
    """Read more than FILE_BYTES characters, so that `_last_whole_lines` sees that a longer file was cut."""
    try:
        return tail(files.resolve(Path(path)), (FILE_BYTES + 1) * _LONGEST_UTF8_CHARACTER)
    except (OSError, AgentError) as error:
        return f"not read: {error}".encode()


def _last_whole_lines(text: str) -> str:
    """A line that was cut may hold half of a secret, which could not be masked."""
    if len(text) <= FILE_BYTES:
        return text
    _cut_line, _, whole_lines = text[-FILE_BYTES:].partition("\n")
    return whole_lines


def _changed_at(unit: UnitState) -> float:
    return int(unit.StateChangeTimestampMonotonic or 0) / _MICROSECONDS_PER_SECOND


def _has_changed(unit: UnitState, since: float) -> bool:
    return _changed_at(unit) > since and not unit.Id.startswith(_ALWAYS_BUSY)


def _has_ended_badly(unit: UnitState) -> bool:
    return unit.Result not in ("", "success")


def _has_crashed(unit: UnitState) -> bool:
    return _has_ended_badly(unit) or unit.has_restarted


def _is_dead(unit: UnitState) -> bool:
    if _has_crashed(unit):
        return True
    # A daemon may exit 0 on a fatal error.
    is_daemon = unit.Type not in ("", "oneshot")
    return is_daemon and unit.ActiveState == "inactive"


def _describe_unit(unit: UnitState) -> str:
    notes = [unit.SubState]
    if _has_ended_badly(unit):
        notes.append(unit.Result)
        notes.append(f"status {unit.ExecMainStatus or '?'}")
    if unit.has_restarted:
        notes.append(f"{unit.NRestarts} restarts")
    return f"{unit.Id} is {unit.ActiveState} ({', '.join(notes)})"


def _kernel_complaints(layout: Layout, since: float) -> list[str]:
    complaints = []
    for microseconds, text in re.findall(_KERNEL_RECORD, _read_kernel_log(layout)):
        is_recent = int(microseconds) / _MICROSECONDS_PER_SECOND >= since
        if is_recent and _KERNEL_TROUBLE.search(text):
            complaints.append(text)
    return complaints[-_MOST_KERNEL_LINES:]


def _read_kernel_log(layout: Layout) -> str:
    data = bytearray()
    with contextlib.suppress(OSError):
        fd = os.open(layout.root / "dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
        with open(fd, "rb", buffering=0) as log:
            while len(data) < _KERNEL_LOG_BYTES:
                # Each read gives one record.
                record = log.read(_KERNEL_RECORD_BYTES)
                if not record:
                    break
                data += record
    return data.decode("utf-8", "replace")


def _of_disks() -> Iterator[Symptom]:
    disks = _local_disks()
    full_disks = [disk for disk in disks if disk.is_full]
    if full_disks:
        yield Symptom("a disk is full", "\n".join(disk.describe() for disk in full_disks), is_clue=True)
    yield Symptom("disks", "\n".join(disk.describe() for disk in disks))


class _Disk:
    def __init__(self, mount_point: str) -> None:
        usage = os.statvfs(mount_point)
        self._mount_point = mount_point
        self._size = usage.f_blocks * usage.f_frsize
        self._free = usage.f_bavail * usage.f_frsize
        self._lacks_inodes = usage.f_files > 0 and usage.f_favail == 0
        self._is_read_only = bool(usage.f_flag & os.ST_RDONLY)

    @property
    def is_full(self) -> bool:
        if self._is_read_only:
            return False
        return self._lacks_inodes or self._free < min(FULL_BYTES, self._size * FULL_SHARE)

    def describe(self) -> str:
        text = f"{self._mount_point} has {self._free // _MEBIBYTE} of {self._size // _MEBIBYTE} MiB free"
        if self._lacks_inodes:
            text += ", and no inodes"
        return text


def _local_disks() -> list[_Disk]:
    """Return each local filesystem once, at its first mount point."""
    disks: dict[int, _Disk] = {}
    for mount in mounted():
        if mount.type not in _LOCAL_FILESYSTEMS or not os.path.isdir(mount.point):
            continue
        with contextlib.suppress(OSError):
            device = os.stat(mount.point).st_dev
            if device not in disks:
                disks[device] = _Disk(mount.point)
    return list(disks.values())
