"""The one way to write a file: privately, then owner and mode, sync, rename, sync the directory."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import threading
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Callable

from agent.host.mount_table import mounted
from agent.writing import write_all

SELINUX_LABEL = "security.selinux"
_ACCESS_LIST = "system.posix_acl_access"
_BLOCK_BYTES = 1 << 20
_DISK_FILESYSTEMS = {"ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "zfs", "vfat", "overlay"}
_names_in_use: set[Path] = set()
_names_lock = threading.Lock()


@contextlib.contextmanager
def scratch_name(directory: Path, subject: str) -> Iterator[Path]:
    """Reserve a name for work in progress. It is the same each time, so a retry finds what a power cut left."""
    stem = f".bootstrap-agent-{zlib.crc32(os.fsencode(subject)):08x}"
    with _names_lock:
        number = 0
        while directory / f"{stem}-{number}" in _names_in_use:
            number += 1
        name = directory / f"{stem}-{number}"
        _names_in_use.add(name)

    try:
        yield name
    finally:
        _names_in_use.discard(name)


class Staged:
    """A private file that is not yet at its place."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.unlink(missing_ok=True)
        self.fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)

    def write(self, data: bytes) -> None:
        write_all(self.fd, data)

    def clear(self) -> None:
        os.ftruncate(self.fd, 0)
        os.lseek(self.fd, 0, os.SEEK_SET)

    def adopt(self, other: Path) -> None:
        adopt(other, self.fd, self.path)

    def commit(self, target: Path, mode: int, owner: tuple[int, int] | None = None, sync: bool = True) -> None:
        if owner:
            os.fchown(self.fd, *owner)
        # The mode is set after the owner, as chown clears setuid.
        os.fchmod(self.fd, mode)
        if sync:
            os.fsync(self.fd)

        os.replace(self.path, target)
        if sync:
            sync_path(target.parent)


@contextlib.contextmanager
def staged_for(target: Path, directory: Path | None = None) -> Iterator[Staged]:
    """Make a file on the target's disk, which is removed unless it is committed."""
    with scratch_name(directory or target.parent, str(target)) as name:
        try:
            staged = Staged(name)
            try:
                yield staged
            finally:
                os.close(staged.fd)
                with contextlib.suppress(OSError):
                    name.unlink()
        except OSError as error:
            # The scratch name would mean nothing to the reader of the error.
            if error.filename in (None, str(name), name):
                error.filename = str(target)
            raise


def write_file(path: Path, data: bytes, mode: int = 0o644, *, sync: bool = True) -> None:
    make_directories(path.parent, sync=sync)
    with staged_for(path) as staged:
        staged.write(data)
        staged.commit(path, mode, sync=sync)


def adopt(other: Path, fd: int, path: Path | str, directory: int | None = None) -> None:
    """Give the empty file that `fd` and `path` name another private file's content, by a rename where that works."""
    with open(other, "r+b", buffering=0) as adopted:
        try:
            _match_inheritance(fd, adopted.fileno())
            os.replace(other, path, dst_dir_fd=directory)
        except OSError:
            _move_content(other, fd)
            return
        os.dup2(adopted.fileno(), fd, inheritable=False)


def _match_inheritance(model: int, fd: int) -> None:
    """Give a file the group, the ACL and the label that another got from its directory, and none of its own."""
    os.fchown(fd, -1, os.fstat(model).st_gid)
    for name in (SELINUX_LABEL, _ACCESS_LIST):
        wanted = _attribute(model, name)
        if wanted == _attribute(fd, name):
            continue
        if wanted is None:
            os.removexattr(fd, name)
        else:
            os.setxattr(fd, name, wanted)


def _attribute(fd: int, name: str) -> bytes | None:
    try:
        return os.getxattr(fd, name)
    except (OSError, AttributeError):  # The file may lack the attribute, or the system may not support it.
        return None


def _move_content(source: Path, fd: int) -> None:
    with open(source, "rb") as old, open(fd, "wb", closefd=False) as new:
        while block := old.read(_BLOCK_BYTES):
            new.write(block)
    source.unlink()


def copy_labels(source: int, target: int, *, with_acl: bool = True) -> None:
    names = [SELINUX_LABEL]
    if with_acl:
        names.append(_ACCESS_LIST)

    for name in names:
        # The file may lack the attribute, or the system may not support it.
        with contextlib.suppress(OSError, AttributeError):
            os.setxattr(target, name, os.getxattr(source, name))


def make_directories(path: Path, owner: tuple[int, int] | None = None, *, sync: bool = True) -> bool:
    """Make a directory and its parents. Return whether this call made it."""
    if path.is_dir():
        return False

    make_directories(path.parent, owner, sync=sync)
    try:
        path.mkdir(0o755)
    except FileExistsError:
        # A step that runs beside this one may have made it just now.
        if path.is_dir():
            return False
        raise NotADirectoryError(errno.ENOTDIR, "exists, and is not a directory", str(path)) from None

    if owner:
        os.chown(path, *owner, follow_symlinks=False)
    if sync:
        sync_path(path.parent)
    return True


def sync_path(path: Path, how: Callable[[int], None] | None = None) -> None:
    sync = how or os.fsync
    fd = os.open(path, os.O_RDONLY)
    try:
        sync(fd)
    finally:
        os.close(fd)


def start_writeback(fd: int, start: int, length: int) -> None:
    """Keep the disk busy while the network is, so that the final sync has little left to do."""
    with contextlib.suppress(OSError, AttributeError):
        # On pages that are still dirty, this advice only starts their writing; they stay in the cache.
        os.posix_fadvise(fd, start, length, os.POSIX_FADV_DONTNEED)


def sync_filesystem(fd: int) -> None:
    """Flush the whole filesystem that holds the descriptor. For many files, that is quicker than a flush of each."""
    syncfs = _load_syncfs()
    syncfs(fd)


def sync_disks() -> None:
    """Flush what a command wrote, wherever it wrote. Unlike sync(2), a dead NFS server cannot hang this."""
    mounts = mounted()
    if not mounts:
        os.sync()
        return

    synced_devices = set()
    for mount in mounts:
        if mount.type not in _DISK_FILESYSTEMS or not mount.options.startswith("rw"):
            continue
        path = Path(mount.point)
        with contextlib.suppress(PermissionError, FileNotFoundError):
            device = path.stat().st_dev
            if device not in synced_devices:
                sync_path(path, sync_filesystem)
                synced_devices.add(device)


@functools.cache
def _load_syncfs() -> Callable[[int], None]:
    """Return the C library's syncfs(2), which Python does not offer. Without it, every filesystem is flushed."""
    try:
        # Some builds of Python lack ctypes, and it is not needed before the guard is armed.
        import ctypes

        c_syncfs = ctypes.CDLL(None, use_errno=True).syncfs
    except (ImportError, AttributeError):
        return lambda _fd: os.sync()

    def syncfs(fd: int) -> None:
        if c_syncfs(fd) != 0:
            number = ctypes.get_errno()
            raise OSError(number, os.strerror(number))

    return syncfs
