"""Writes the files that no rename can replace: the kernel's own, and those that are mounted by themselves."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterable
from pathlib import Path

from agent.errors import AgentError
from agent.host.mount_table import Entry, mounted

_KERNEL_FILESYSTEMS = {
    "proc",
    "sysfs",
    "cgroup",
    "cgroup2",
    "configfs",
    "debugfs",
    "tracefs",
    "securityfs",
    "selinuxfs",
    "binfmt_misc",
}
_LONGEST_SETTING = 64 << 10


def is_kernel_file(path: Path) -> bool:
    mount = _mount_of(path)
    return mount is not None and mount.type in _KERNEL_FILESYSTEMS


def is_mounted(path: Path) -> bool:
    mount = _mount_of(path)
    return mount is not None and mount.point == str(path)


def write_kernel_file(path: Path, data: bytes) -> bool:
    """Write one of the kernel's settings. Return whether it had another value."""
    if not path.exists():
        raise AgentError("step_failed", f"this kernel has no {path}", "check the name, and that its module is loaded")
    if _has_value(path, data):
        return False

    try:
        with open(os.open(path, os.O_WRONLY), "wb", buffering=0) as setting:
            # There is only one write, as the kernel takes each as a value of its own.
            written = setting.write(data)
    except OSError as error:
        hint = "check the value, and that this setting can be changed here"
        raise AgentError("step_failed", f"the kernel refused the write to {path}: {error.strerror}", hint) from error

    if data[written:].strip():
        raise AgentError("step_failed", f"the kernel took only the start of the value for {path}", "give one value")
    return True


def _has_value(path: Path, value: bytes) -> bool:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as setting:
            current = setting.read(_LONGEST_SETTING) or b""
    except OSError:
        return False

    # The kernel has its own spacing. Of a list of choices, it shows the chosen one in brackets.
    words = current.split()
    if not words:
        return False
    return words == value.split() or b"[" + value.strip() + b"]" in words


def overwrite(fd: int, blocks: Iterable[bytes], size: int) -> None:
    """Replace a file's content. The space is claimed first, so that a full disk leaves the old content whole."""
    old_size = os.fstat(fd).st_size
    try:
        if size:
            os.posix_fallocate(fd, 0, size)
    except OSError as error:
        os.ftruncate(fd, old_size)
        if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
            raise

    with open(fd, "wb", closefd=False) as file:
        file.writelines(blocks)
        file.truncate()
    os.fsync(fd)


def _mount_of(path: Path) -> Entry | None:
    # Of several mounts at one point, the last is on top.
    mounts = {mount.point: mount for mount in mounted()}
    for candidate in (path, *path.parents):
        if str(candidate) in mounts:
            return mounts[str(candidate)]
    return None
