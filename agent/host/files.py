"""Changes to the user's files: only the difference, and never half-way where a rename can be used."""

from __future__ import annotations

import contextlib
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from agent.errors import AgentError
from agent.host import in_place
from agent.host.durable import Staged, copy_labels, make_directories, staged_for, sync_path
from agent.host.layout import Layout

MOST_LINKS = 40
_BLOCK = 1 << 20


def resolve(path: Path) -> Path:
    """Follow links, dangling ones too, unless a user could have planted one to aim root at another's file."""
    done, left, followed = Path("/"), list(reversed(path.parts[1:])), 0
    while left:
        part = left.pop()
        here = done.parent if part == ".." else done / part
        if not here.is_symlink():
            done = here
            continue
        followed += 1
        if followed > MOST_LINKS:
            raise AgentError("step_failed", f"{path} leads into a loop of links", "remove one of the links")
        target = done / os.readlink(here)
        planter = here.lstat().st_uid
        reached = target if target.exists() else nearest_directory(target)
        if planter not in (0, os.geteuid()) and reached.stat().st_uid != planter:
            raise AgentError(
                "step_failed",
                f"{here} is a link to {target}, made by user {planter}, who does not own that",
                "name the real path, or let root own the link",
            )
        done, left = Path("/"), left + list(reversed(target.parts[1:]))
    return done


def nearest_directory(path: Path) -> Path:
    return next(candidate for candidate in (path, *path.parents) if candidate.is_dir())


def make_parents(path: Path, owner: tuple[int, int] | None) -> None:
    """Inside a directory of the owner's they are the owner's too, as ~/.ssh must be. Elsewhere they are ours."""
    theirs = owner and owner[0] != os.geteuid() and owner[0] == nearest_directory(path.parent).stat().st_uid
    make_directories(path.parent, owner if theirs else None)


def default_mode(old: os.stat_result | None, *, is_secret: bool) -> int:
    """For a file that was given no mode. An existing one's group may be how its program reads it, so that stays."""
    if old is None:
        return 0o600 if is_secret else 0o644
    mode = stat.S_IMODE(old.st_mode)
    return mode & ~stat.S_IRWXO if is_secret else mode


def write(path: Path, data: bytes, owner: tuple[int, int] | None, mode: int | None, *, is_secret: bool = False) -> bool:
    """Make the file hold these bytes. Tells whether anything changed."""
    target = resolve(path)
    if in_place.is_kernels(target):
        return _write_to_kernel(target, data, owner, mode)
    # Not staged beside it, as the directory around such a file is often read-only.
    if regular_file(target) and in_place.is_mounted(target):
        with tempfile.TemporaryFile(dir=Layout().runtime) as content:
            content.write(data)
            content.flush()
            return _overwrite(target, content.fileno(), owner, mode, is_secret)
    # Staging a file would change its directory's time, which tells `service` that settings were added or removed.
    old = regular_file(target)
    if old and old.st_size == len(data):
        with open(os.open(target, os.O_RDONLY | os.O_NOFOLLOW), "rb") as current:
            if current.read() == data:
                wanted_mode = default_mode(old, is_secret=is_secret) if mode is None else mode
                return set_attributes(current.fileno(), owner, wanted_mode)
    make_parents(target, owner)
    with staged_for(target) as staged:
        staged.write(data)
        return install(staged, target, owner, mode, is_secret=is_secret)


def is_fixed(target: Path) -> bool:
    """Whether no rename can replace it. Its content is staged elsewhere, as its directory is often read-only."""
    return in_place.is_kernels(target) or (target.is_file() and in_place.is_mounted(target))


def install(
    staged: Staged, target: Path, owner: tuple[int, int] | None, mode: int | None, *, is_secret: bool = False
) -> bool:
    """Put a staged file at a resolved path. What is not given stays as the old file had it."""
    if in_place.is_kernels(target):
        return _write_to_kernel(target, staged.path.read_bytes(), owner, mode)
    old = regular_file(target)
    if old and in_place.is_mounted(target):
        return _overwrite(target, staged.fd, owner, mode, is_secret)
    if mode is None:
        mode = default_mode(old, is_secret=is_secret)
    if old is None:
        staged.commit(target, mode, owner)
        return True
    with open(os.open(target, os.O_RDONLY | os.O_NOFOLLOW), "rb") as current:
        if same_content(current.fileno(), staged.fd):
            return set_attributes(current.fileno(), owner, mode)
        copy_labels(current.fileno(), staged.fd)
    staged.commit(target, mode, completed_owner(owner, old))
    return True


def _write_to_kernel(target: Path, data: bytes, owner: tuple[int, int] | None, mode: int | None) -> bool:
    with contextlib.suppress(FileNotFoundError, PermissionError):
        make_directories(target.parent, sync=False)  # a new cgroup comes with its files
    regular_file(target)
    changed = in_place.tell_kernel(target, data)
    if owner or mode is not None:
        with open(os.open(target, os.O_WRONLY), "wb") as setting:
            changed |= set_attributes(setting.fileno(), owner, mode, sync=False)
    return changed


def _overwrite(target: Path, content: int, owner: tuple[int, int] | None, mode: int | None, is_secret: bool) -> bool:
    with open(os.open(target, os.O_RDONLY | os.O_NOFOLLOW), "rb") as current:
        if mode is None:
            mode = default_mode(os.fstat(current.fileno()), is_secret=is_secret)
        changed = set_attributes(current.fileno(), owner, mode)  # first, as the content may be a secret
        if same_content(current.fileno(), content):
            return changed
    with open(os.open(target, os.O_RDWR | os.O_NOFOLLOW), "rb") as current:
        in_place.overwrite(current.fileno(), _blocks(content), os.fstat(content).st_size)
    return True


def regular_file(path: Path) -> os.stat_result | None:
    try:
        found = path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    if not stat.S_ISREG(found.st_mode):
        what = "a directory" if stat.S_ISDIR(found.st_mode) else "not a regular file"
        raise AgentError("step_failed", f"{path} is {what}", "give the whole path of a file")
    return found


def same_content(one: int, other: int) -> bool:
    same_size = os.fstat(one).st_size == os.fstat(other).st_size
    return same_size and all(ours == theirs for ours, theirs in zip(_blocks(one), _blocks(other)))


def _blocks(fd: int) -> Iterator[bytes]:
    return (os.pread(fd, _BLOCK, at) for at in range(0, os.fstat(fd).st_size, _BLOCK))


def set_attributes(fd: int, owner: tuple[int, int] | None, mode: int | None, *, sync: bool = True) -> bool:
    old = os.fstat(fd)
    new_owner, old_mode = completed_owner(owner, old), stat.S_IMODE(old.st_mode)
    if new_owner == (old.st_uid, old.st_gid) and mode in (None, old_mode):
        return False
    os.fchown(fd, *new_owner)
    if mode is not None:
        os.fchmod(fd, mode)
    if sync:
        os.fsync(fd)
    return True


def remove(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        path.unlink()
        sync_path(path.parent)


def completed_owner(owner: tuple[int, int] | None, old: os.stat_result) -> tuple[int, int]:
    user, group = owner or (-1, -1)
    return (old.st_uid if user < 0 else user, old.st_gid if group < 0 else group)
