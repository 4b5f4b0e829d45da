"""Files that no rename can replace: the kernel's own, and those that are mounted by themselves."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterable
from pathlib import Path

from agent.errors import AgentError
from agent.host.mount_table import Entry, mounted

_KERNEL_FILESYSTEMS = {
    *("proc", "sysfs", "cgroup", "cgroup2", "configfs", "debugfs"),
    *("tracefs", "securityfs", "selinuxfs", "binfmt_misc"),
}


def is_kernels(path: Path) -> bool:
    mount = _mount_of(path)
    return mount is not None and mount.type in _KERNEL_FILESYSTEMS


def is_mounted(path: Path) -> bool:
    mount = _mount_of(path)
    return mount is not None and mount.point == str(path)


def tell_kernel(path: Path, data: bytes) -> bool:
    """Tells whether it had to be written."""
    if not path.exists():
        raise AgentError("step_failed", f"this kernel has no {path}", "check the name, and that its module is loaded")
    with contextlib.suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as current:
        # It has its own spacing. Of a list of choices, it shows the chosen one in brackets.
        shown = (current.read(1 << 16) or b"").split()
        if shown and (shown == data.split() or b"[%s]" % data.strip() in shown):
            return False
    try:
        with open(os.open(path, os.O_WRONLY), "wb", buffering=0) as setting:
            taken = setting.write(data)  # in one call, as each is a value of its own
    except OSError as error:
        hint = "check the value, and that this setting can be changed here"
        raise AgentError("step_failed", f"the kernel refused the write to {path}: {error.strerror}", hint) from error
    if data[taken:].strip():
        raise AgentError("step_failed", f"the kernel took only the start of the value for {path}", "give one value")
    return True


def overwrite(fd: int, blocks: Iterable[bytes], size: int) -> None:
    """The space is claimed first, so that a full disk leaves the old content whole."""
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
    mounts = {mount.point: mount for mount in mounted()}  # of several at one point, the last is on top
    return next((mounts[str(place)] for place in (path, *path.parents) if str(place) in mounts), None)
