"""What the machine shows after a failure: its units, the kernel's complaints, its disks and its memory."""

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
from agent.redaction import SECRETS

MOST_UNITS, JOURNAL_LINES = 12, 100
MOST_FILES, FILE_BYTES = 20, 128 << 10
TRACED_BYTES = 4 << 20  # searched for secrets that `set -x` shows, which the end of the log may use
FULL_BYTES, FULL_SHARE = 64 << 20, 0.02
_PROPERTIES = "Id,Type,ActiveState,SubState,Result,NRestarts,ExecMainStatus,StateChangeTimestampMonotonic"
_ALWAYS_BUSY = ("bootstrap-agent", "cloud-", "systemd-", "getty", "serial-getty", "user", "modprobe", "dbus")
_DISKS = {"ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "zfs", "overlay", "tmpfs"}  # a network mount may hang
_KERNEL_TROUBLE = re.compile(r"[Oo]ut of memory|oom-kill|segfault at|I/O error|Remounting filesystem read-only")


class Symptom(NamedTuple):
    title: str
    text: str
    is_clue: bool = False  # it probably bears on the failure


def of_machine(layout: Layout, since: float) -> Iterator[Symptom]:
    """These hold nothing that a program has printed. `since` is a monotonic time."""
    if lines := _kernel_trouble(layout, since):
        yield Symptom("the kernel", "\n".join(lines), is_clue=True)
    yield from _disks()
    memory = re.findall(r"(?m)^(?:MemTotal|MemAvailable|SwapTotal|SwapFree):.*", Path("/proc/meminfo").read_text())
    yield Symptom("memory", "\n".join(memory))


def of_units(since: float, deadline: Deadline) -> Iterator[Symptom]:
    """Each that has failed, or has changed since then, whoever started it. The dead come first."""
    shown = process.read(["systemctl", "show", f"--property={_PROPERTIES}", "*.service", "*.mount"], deadline).stdout
    units = [dict(re.findall(r"(?m)^(\w+)=(.*)$", block)) for block in shown.split("\n\n") if "Id=" in block]

    def changed_at(unit: dict[str, str]) -> float:
        return int(unit.get("StateChangeTimestampMonotonic") or 0) / 1e6

    def is_touched(unit: dict[str, str]) -> bool:
        return changed_at(unit) > since and not unit["Id"].startswith(_ALWAYS_BUSY)

    chosen = [unit for unit in units if is_touched(unit) or unit.get("ActiveState") == "failed"]
    for unit in sorted(chosen, key=lambda unit: (not _has_crashed(unit), not _is_dead(unit), -changed_at(unit)))[
        :MOST_UNITS
    ]:
        argv = ["journalctl", f"--unit={unit['Id']}", "--boot", f"--lines={JOURNAL_LINES}", "--output=cat"]
        journal = process.read([*argv, "--no-pager"], deadline).stdout
        yield Symptom(_state_of(unit), _last_whole_lines(journal), is_touched(unit) and _is_dead(unit))


def of_logs(layout: Layout, patterns: Sequence[str]) -> Iterator[Symptom]:
    SECRETS.hide_traced(tail(layout.root / "var/log/cloud-init-output.log", TRACED_BYTES))
    if output := CloudInit(layout).last_output():
        yield Symptom("cloud-init's output", output.decode("utf-8", "replace"))
    paths = [path for pattern in patterns for path in sorted(glob.glob(pattern)) if os.path.isfile(path)]
    for path in sorted(set(paths), key=lambda path: -os.path.getmtime(path))[:MOST_FILES]:
        try:
            data = tail(files.resolve(Path(path)), 4 * FILE_BYTES + 4)
        except (OSError, AgentError) as error:
            data = f"not read: {error}".encode()
        SECRETS.hide_traced(data)
        yield Symptom(path, _last_whole_lines(data.decode("utf-8", "replace")))


def _last_whole_lines(text: str) -> str:
    """A line that was cut may hold half of a secret, which could not be masked."""
    return text if len(text) <= FILE_BYTES else text[-FILE_BYTES:].partition("\n")[2]


def _has_crashed(unit: dict[str, str]) -> bool:
    return unit.get("Result", "success") != "success" or unit.get("NRestarts", "0") != "0"


def _is_dead(unit: dict[str, str]) -> bool:
    """A daemon may exit 0 on a fatal error."""
    return _has_crashed(unit) or (unit.get("ActiveState") == "inactive" and unit.get("Type", "oneshot") != "oneshot")


def _state_of(unit: dict[str, str]) -> str:
    notes = [unit.get("SubState", "")]
    if unit.get("Result", "success") != "success":
        notes += [unit["Result"], f"status {unit.get('ExecMainStatus', '?')}"]
    if unit.get("NRestarts", "0") != "0":
        notes.append(f"{unit['NRestarts']} restarts")
    return f"{unit['Id']} is {unit.get('ActiveState')} ({', '.join(notes)})"


def _kernel_trouble(layout: Layout, since: float) -> list[str]:
    """Each read gives one record: its priority, number and time in microseconds, and then its text."""
    data = bytearray()
    with (
        contextlib.suppress(OSError),
        open(os.open(layout.root / "dev/kmsg", os.O_RDONLY | os.O_NONBLOCK), "rb", 0) as log,
    ):
        while len(data) < 4 << 20 and (record := log.read(8192)):
            data += record
    records = re.findall(r"(?m)^\d+,\d+,(\d+),[^;]*;(.*)$", data.decode("utf-8", "replace"))
    return [text for at, text in records if int(at) / 1e6 >= since and _KERNEL_TROUBLE.search(text)][-20:]


def _disks() -> Iterator[Symptom]:
    lines, full, seen = [], [], set()
    for mount in mounted():
        with contextlib.suppress(OSError):
            if mount.type not in _DISKS or not os.path.isdir(mount.point) or os.stat(mount.point).st_dev in seen:
                continue
            seen.add(os.stat(mount.point).st_dev)
            usage = os.statvfs(mount.point)
            size, free = usage.f_blocks * usage.f_frsize, usage.f_bavail * usage.f_frsize
            has_no_inodes = usage.f_files > 0 and usage.f_favail == 0
            lines.append(f"{mount.point} has {free >> 20} of {size >> 20} MiB free")
            lines[-1] += ", and no inodes" if has_no_inodes else ""
            if not usage.f_flag & os.ST_RDONLY and (free < min(FULL_BYTES, size * FULL_SHARE) or has_no_inodes):
                full.append(lines[-1])
    if full:
        yield Symptom("a disk is full", "\n".join(full), is_clue=True)
    yield Symptom("disks", "\n".join(lines))
