"""The one way to write a file: privately, then owner and mode, sync, rename, sync the directory."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import threading
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Callable

from agent.host.mount_table import mounted

SELINUX_LABEL = "security.selinux"
_DISK_FILESYSTEMS = {"ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "zfs", "vfat", "overlay"}
_names_in_use: set[Path] = set()
_names_lock = threading.Lock()


@contextlib.contextmanager
def scratch_name(directory: Path, subject: str) -> Iterator[Path]:
    """A name for work in progress. It is the same each time, so a retry finds what a power cut left."""
    stem = f".bootstrap-agent-{zlib.crc32(os.fsencode(subject)):08x}"
    with _names_lock:
        names = (directory / f"{stem}-{number}" for number in itertools.count())
        name = next(name for name in names if name not in _names_in_use)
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
        view = memoryview(data)
        while view:
            view = view[os.write(self.fd, view) :]

    def clear(self) -> None:
        os.ftruncate(self.fd, 0)
        os.lseek(self.fd, 0, os.SEEK_SET)

    def adopt(self, other: Path) -> None:
        """Take another private file's content, by a rename where both are on one filesystem."""
        adopted = os.open(other, os.O_RDWR)
        try:
            os.replace(other, self.path)
        except OSError:
            os.close(adopted)
            move_content(other, self.fd)
            return
        # It must look as if it had been made here.
        copy_labels(self.fd, adopted)
        with contextlib.suppress(PermissionError):
            os.fchown(adopted, -1, os.fstat(self.fd).st_gid)
        os.close(self.fd)
        self.fd = adopted

    def commit(self, target: Path, mode: int, owner: tuple[int, int] | None = None, sync: bool = True) -> None:
        if owner:
            os.fchown(self.fd, *owner)
        os.fchmod(self.fd, mode)  # after the owner, as chown clears setuid
        if sync:
            os.fsync(self.fd)
        os.replace(self.path, target)
        if sync:
            sync_path(target.parent)


@contextlib.contextmanager
def staged_for(target: Path, directory: Path | None = None) -> Iterator[Staged]:
    """A file on the target's disk, which is removed unless it is committed."""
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
            if error.filename in (None, str(name), name):
                error.filename = str(target)
            raise


def write_file(path: Path, data: bytes, mode: int = 0o644, *, sync: bool = True) -> None:
    make_directories(path.parent, sync=sync)
    with staged_for(path) as staged:
        staged.write(data)
        staged.commit(path, mode, sync=sync)


def move_content(source: Path, fd: int) -> None:
    with open(source, "rb") as old, open(fd, "wb", closefd=False) as new:
        while block := old.read(1 << 20):
            new.write(block)
    source.unlink()


def copy_labels(source: int, target: int, *, with_acl: bool = True) -> None:
    for name in (SELINUX_LABEL, "system.posix_acl_access") if with_acl else (SELINUX_LABEL,):
        with contextlib.suppress(OSError, AttributeError):  # absent, or not supported here
            os.setxattr(target, name, os.getxattr(source, name))


def make_directories(path: Path, owner: tuple[int, int] | None = None, *, sync: bool = True) -> bool:
    if path.is_dir():
        return False
    make_directories(path.parent, owner, sync=sync)
    try:
        path.mkdir(0o755)
    except FileExistsError:
        if path.is_dir():  # a step beside this one was quicker
            return False
        raise NotADirectoryError(20, "exists, and is not a directory", str(path)) from None
    if owner:
        os.chown(path, *owner, follow_symlinks=False)
    if sync:
        sync_path(path.parent)
    return True


def sync_path(path: Path, how: Callable[[int], None] | None = None) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        (how or os.fsync)(fd)
    finally:
        os.close(fd)


def sync_filesystem(fd: int) -> None:
    """One flush for many files."""
    _syncfs()(fd)


def sync_disks() -> None:
    """Flush what a command wrote, wherever it wrote. Unlike sync(2), a dead NFS server cannot hang this."""
    if not (mounts := mounted()):
        os.sync()
    done = set()
    for mount in mounts:
        if mount.type in _DISK_FILESYSTEMS and mount.options.startswith("rw"):
            path = Path(mount.point)
            with contextlib.suppress(PermissionError, FileNotFoundError):
                if (device := path.stat().st_dev) not in done:
                    sync_path(path, sync_filesystem)
                    done.add(device)


@functools.cache
def _syncfs() -> Callable[[int], None]:
    try:
        import ctypes

        call = ctypes.CDLL(None, use_errno=True).syncfs
    except (ImportError, AttributeError):
        return lambda _fd: os.sync()

    def syncfs(fd: int) -> None:
        if call(fd) != 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    return syncfs
