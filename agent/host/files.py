"""Changes the user's files: only the difference, and never half-way where a rename can be used."""

from __future__ import annotations

import contextlib
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from agent.errors import AgentError
from agent.host import in_place
from agent.host.accounts import UNCHANGED_ID
from agent.host.durable import Staged, copy_labels, make_directories, staged_for, sync_path
from agent.host.layout import Layout

MOST_LINKS = 40
_BLOCK_BYTES = 1 << 20


def resolve(path: Path) -> Path:
    """Follow links, dangling ones too, unless a user could have planted one to aim root at another's file."""
    resolved = Path("/")
    remaining = list(path.parts[1:])
    links_followed = 0

    while remaining:
        part = remaining.pop(0)
        current = resolved.parent if part == ".." else resolved / part
        if not current.is_symlink():
            resolved = current
            continue

        links_followed += 1
        if links_followed > MOST_LINKS:
            raise AgentError("step_failed", f"{path} leads into a loop of links", "remove one of the links")

        target = resolved / os.readlink(current)
        _refuse_planted_link(current, target)
        resolved = Path("/")
        remaining = [*target.parts[1:], *remaining]

    return resolved


def _refuse_planted_link(link: Path, target: Path) -> None:
    link_owner = link.lstat().st_uid
    reached = target if target.exists() else nearest_directory(target)
    is_trusted = link_owner in (0, os.geteuid())
    if not is_trusted and reached.stat().st_uid != link_owner:
        raise AgentError(
            "step_failed",
            f"{link} is a link to {target}, made by user {link_owner}, who does not own that",
            "name the real path, or let root own the link",
        )


def nearest_directory(path: Path) -> Path:
    """Return the path if it is a directory, and otherwise the nearest of its parents that is."""
    while not path.is_dir() and path != path.parent:
        path = path.parent
    return path


def make_parents(path: Path, owner: tuple[int, int] | None) -> None:
    """Make a file's directories. Inside one of the owner's they are the owner's too, as ~/.ssh must be."""
    if owner and _is_in_directory_of_other_user(path, owner[0]):
        make_directories(path.parent, owner)
    else:
        make_directories(path.parent)


def _is_in_directory_of_other_user(path: Path, uid: int) -> bool:
    return uid != os.geteuid() and uid == nearest_directory(path.parent).stat().st_uid


def default_mode(old: os.stat_result | None, *, is_secret: bool) -> int:
    """Return the mode for a file that was given none."""
    if old is None:
        return 0o600 if is_secret else 0o644

    mode = stat.S_IMODE(old.st_mode)
    if is_secret:
        # The group keeps its access, as that may be how the file's program reads it.
        return mode & ~stat.S_IRWXO
    return mode


def write(path: Path, data: bytes, owner: tuple[int, int] | None, mode: int | None, *, is_secret: bool = False) -> bool:
    """Make the file hold these bytes. Return whether anything changed."""
    target = resolve(path)
    if in_place.is_kernel_file(target):
        return _write_to_kernel(target, data, owner, mode)

    old = regular_file(target)
    if old and in_place.is_mounted(target):
        # The content is not staged beside a mounted file, as the directory around one is often read-only.
        with tempfile.TemporaryFile(dir=Layout().runtime) as content:
            content.write(data)
            content.flush()
            return _overwrite(target, content.fileno(), owner, mode, is_secret)

    # Staging a file would change its directory's time, which tells `service` that settings were added or removed.
    if old and old.st_size == len(data):
        with _open_without_following(target) as current:
            if current.read() == data:
                if mode is None:
                    mode = default_mode(old, is_secret=is_secret)
                return set_attributes(current.fileno(), owner, mode)

    make_parents(target, owner)
    with staged_for(target) as staged:
        staged.write(data)
        return install(staged, target, owner, mode, is_secret=is_secret)


def is_fixed(target: Path) -> bool:
    """Return whether no rename can replace the file.

    The content of such a file must be staged elsewhere, as its directory is often read-only.
    """
    if in_place.is_kernel_file(target):
        return True
    return target.is_file() and in_place.is_mounted(target)


def install(
    staged: Staged, target: Path, owner: tuple[int, int] | None, mode: int | None, *, is_secret: bool = False
) -> bool:
    """Put a staged file at a resolved path, and return whether anything changed.

    An owner or a mode that is not given stays as the old file had it.
    """
    if in_place.is_kernel_file(target):
        return _write_to_kernel(target, staged.path.read_bytes(), owner, mode)

    old = regular_file(target)
    if old and in_place.is_mounted(target):
        return _overwrite(target, staged.fd, owner, mode, is_secret)

    if mode is None:
        mode = default_mode(old, is_secret=is_secret)
    if old is None:
        staged.commit(target, mode, owner)
        return True

    with _open_without_following(target) as current:
        if same_content(current.fileno(), staged.fd):
            return set_attributes(current.fileno(), owner, mode)
        copy_labels(current.fileno(), staged.fd)
    staged.commit(target, mode, completed_owner(owner, old))
    return True


def _write_to_kernel(target: Path, data: bytes, owner: tuple[int, int] | None, mode: int | None) -> bool:
    # Making a directory makes a new cgroup, which comes with its files.
    with contextlib.suppress(FileNotFoundError, PermissionError):
        make_directories(target.parent, sync=False)
    regular_file(target)  # This raises for a directory.

    content_changed = in_place.write_kernel_file(target, data)
    if not owner and mode is None:
        return content_changed

    with open(os.open(target, os.O_WRONLY), "wb") as setting:
        attributes_changed = set_attributes(setting.fileno(), owner, mode, sync=False)
    return content_changed or attributes_changed


def _overwrite(target: Path, content_fd: int, owner: tuple[int, int] | None, mode: int | None, is_secret: bool) -> bool:
    with _open_without_following(target) as current:
        if mode is None:
            mode = default_mode(os.fstat(current.fileno()), is_secret=is_secret)
        # The attributes are set first, as the content may be a secret.
        attributes_changed = set_attributes(current.fileno(), owner, mode)
        if same_content(current.fileno(), content_fd):
            return attributes_changed

    with _open_without_following(target, os.O_RDWR) as current:
        in_place.overwrite(current.fileno(), _blocks(content_fd), os.fstat(content_fd).st_size)
    return True


def _open_without_following(path: Path, access: int = os.O_RDONLY) -> BinaryIO:
    return open(os.open(path, access | os.O_NOFOLLOW), "rb")


def regular_file(path: Path) -> os.stat_result | None:
    """Return a regular file's status, or None if nothing is there. Anything else at that path is an error."""
    try:
        status = path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return None

    if not stat.S_ISREG(status.st_mode):
        what = "a directory" if stat.S_ISDIR(status.st_mode) else "not a regular file"
        raise AgentError("step_failed", f"{path} is {what}", "give the whole path of a file")
    return status


def same_content(first_fd: int, second_fd: int) -> bool:
    if os.fstat(first_fd).st_size != os.fstat(second_fd).st_size:
        return False
    return all(first == second for first, second in zip(_blocks(first_fd), _blocks(second_fd)))


def _blocks(fd: int) -> Iterator[bytes]:
    for offset in range(0, os.fstat(fd).st_size, _BLOCK_BYTES):
        yield os.pread(fd, _BLOCK_BYTES, offset)


def set_attributes(fd: int, owner: tuple[int, int] | None, mode: int | None, *, sync: bool = True) -> bool:
    """Give a file that owner and mode. Return whether either changed."""
    old = os.fstat(fd)
    uid, gid = completed_owner(owner, old)
    has_owner = uid == old.st_uid and gid == old.st_gid
    has_mode = mode is None or mode == stat.S_IMODE(old.st_mode)
    if has_owner and has_mode:
        return False

    os.fchown(fd, uid, gid)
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
    """Fill in the user or the group that was not given from the old file."""
    if owner is None:
        return old.st_uid, old.st_gid

    uid, gid = owner
    if uid == UNCHANGED_ID:
        uid = old.st_uid
    if gid == UNCHANGED_ID:
        gid = old.st_gid
    return uid, gid
