"""Moves a staged tree into a directory that exists. It works by descriptor, and follows no link."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from agent.errors import AgentError
from agent.host import files
from agent.host.durable import SELINUX_LABEL, copy_labels, scratch_name, sync_filesystem
from agent.host.mount_table import mounted

Parts = tuple[str, ...]
_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_COPY_BYTES = 1 << 30


class Entry(NamedTuple):
    """What the staged file cannot tell: which of its attributes were asked for, and which it only happened to get."""

    kind: str  # It is "directory", "file" or "link".
    owner: tuple[int, int] | None
    takes_over: bool = False  # It takes the mode and the owner of a file that it replaces.
    has_exact_mode: bool = False  # Such a directory does not inherit setgid.
    is_secret: bool = False


def unsafe(message: str) -> AgentError:
    return AgentError("unsafe_path", message, "nothing was written; mend the source, or choose another `to`")


def merge(top: int, stage: int, target: Path, entries: dict[Parts, Entry]) -> bool:
    """Tell whether anything changed. `top` is the tree, and `stage` is the directory that holds it."""
    with opened(str(target), None) as root, opened("..", stage) as home:
        return _Merge(top, root, target, entries, _creation_defaults(home)).run()


class _Merge:
    """Finds every clash and makes every copy before the first rename, so that a failure changes nothing.

    Throughout, `new` is the descriptor of a staged directory, and `old` that of its counterpart in the target.
    """

    def __init__(self, top: int, root: int, target: Path, entries: dict[Parts, Entry], stage_defaults: object) -> None:
        self._top = top
        self._root = root
        self._target = target
        self._entries = entries
        self._stage_defaults = stage_defaults
        self._mount_points = {mount.point for mount in mounted()}
        # These directories refused a rename from the stage.
        self._out_of_reach: set[Parts] = set()
        # For each file with several names, this maps its inode to the place of its first copy.
        self._first_copies: dict[int, Parts] = {}
        self._changed = False

    def run(self) -> bool:
        while True:
            is_finished = self._attempt()
            if is_finished:
                return self._changed
            self._first_copies.clear()

    def _attempt(self) -> bool:
        """Return False on meeting something that calls for a new plan."""
        moves: dict[Parts, list[str]] = {}
        self._plan(self._top, self._root, (), moves)

        with contextlib.ExitStack() as cleanup:
            holders = {}
            for directory, names in moves.items():
                holders[directory] = self._prepare(directory, names, cleanup)
            copied_into = [directory for directory, holder in holders.items() if holder]
            self._sync(copied_into)

            is_finished = True
            for directory, names in moves.items():
                is_finished = self._rename(directory, names, holders[directory])
                if not is_finished:
                    break
            self._sync(copied_into)
        return is_finished

    def _plan(self, new: int, old: int, directory: Parts, moves: dict[Parts, list[str]]) -> None:
        """Add to `moves` the names that have to be put in place, in this directory and below it."""
        for name in os.listdir(new):
            parts = (*directory, name)
            existing = stat_if_present(name, old)
            if existing:
                self._refuse_other_kind(parts, existing)
                if stat.S_ISDIR(existing.st_mode):
                    with opened(name, new) as inner_new, opened(name, old) as inner_old:
                        self._plan(inner_new, inner_old, parts, moves)
                    continue

                self._take_over_attributes(parts, new, existing)
                if self._is_same(parts, new, old, existing):
                    continue

                path = str(self._target.joinpath(*parts))
                if path in self._mount_points:
                    raise unsafe(f"{path} is a mount point, which cannot be replaced")
            moves.setdefault(directory, []).append(name)

    def _refuse_other_kind(self, parts: Parts, existing: os.stat_result) -> None:
        kind = self._entries[parts].kind
        wants_directory = kind == "directory"
        is_directory = stat.S_ISDIR(existing.st_mode)
        if wants_directory == is_directory:
            return

        path = self._target.joinpath(*parts)
        if stat.S_ISLNK(existing.st_mode):
            raise unsafe(f"{path} is a link, and only root's links to directories inside {self._target} are followed")
        existing_kind = "directory" if is_directory else "file"
        raise unsafe(f"{path} is a {existing_kind}, where the source has a {kind}")

    def _take_over_attributes(self, parts: Parts, new: int, existing: os.stat_result) -> None:
        """Give a staged file that asks for them the owner and the mode of the file that it replaces."""
        entry = self._entries[parts]
        if not entry.takes_over or not stat.S_ISREG(existing.st_mode):
            return

        owner = files.completed_owner(entry.owner, existing)
        self._entries[parts] = entry._replace(owner=owner)
        with opened(parts[-1], new, _FILE) as ours:
            mode = files.default_mode(existing, is_secret=entry.is_secret)
            files.set_attributes(ours, owner, mode, sync=False)

    def _is_same(self, parts: Parts, new: int, old: int, existing: os.stat_result) -> bool:
        name = parts[-1]
        entry = self._entries[parts]
        staged = os.stat(name, dir_fd=new, follow_symlinks=False)
        if staged.st_mode != existing.st_mode:
            return False

        owner = files.completed_owner(entry.owner, existing)
        if owner != (existing.st_uid, existing.st_gid):
            return False

        if entry.kind == "link":
            return os.readlink(name, dir_fd=new) == os.readlink(name, dir_fd=old)
        with opened(name, new, _FILE) as ours, opened(name, old, _FILE) as theirs:
            return files.same_content(ours, theirs)

    def _prepare(self, directory: Parts, names: list[str], cleanup: contextlib.ExitStack) -> str:
        """Get the names ready to be renamed into the directory.

        If the staged files will not do, they are copied into a holder, which is a private directory inside this one.
        Returns the holder's name, or "" if there is none.
        """
        with _opened_below(self._root, directory) as old, _opened_below(self._top, directory) as new:
            if directory not in self._out_of_reach and _creation_defaults(old) == self._stage_defaults:
                self._keep_labels(directory, names, old, new)
                return ""

            # A copy that is made there gets from the kernel the group, the ACL and the label that belong there.
            scratch = scratch_name(self._target.joinpath(*directory), str(self._target))
            holder = cleanup.enter_context(scratch).name
            self._discard(directory, holder)  # A power cut may have left one.
            cleanup.callback(self._discard, directory, holder)
            os.mkdir(holder, 0o700, dir_fd=old)

            with opened_private(holder, old) as copies:
                for name in names:
                    self._copy((*directory, name), new, copies, (*directory, holder))
                self._keep_labels(directory, names, old, copies)
            return holder

    def _keep_labels(self, directory: Parts, names: list[str], old: int, new: int) -> None:
        for name in names:
            entry = self._entries[(*directory, name)]
            existing = stat_if_present(name, old)
            if entry.kind != "file" or not existing or not stat.S_ISREG(existing.st_mode):
                continue

            with opened(name, old, _FILE) as theirs, opened(name, new, _FILE) as ours:
                copy_labels(theirs, ours, with_acl=entry.takes_over)
                if entry.takes_over:
                    # An ACL brings the old file's mode with it.
                    os.fchmod(ours, files.default_mode(existing, is_secret=entry.is_secret))

    def _copy(self, parts: Parts, source: int, target: int, place: Parts) -> None:
        """Copy one entry from the directory `source` to the directory `target`, which is at `place` below the root."""
        name = parts[-1]
        entry = self._entries[parts]
        staged = os.stat(name, dir_fd=source, follow_symlinks=False)
        mode = stat.S_IMODE(staged.st_mode)

        if entry.kind == "link":
            os.symlink(os.readlink(name, dir_fd=source), name, dir_fd=target)
        elif entry.kind == "directory":
            os.mkdir(name, 0o700, dir_fd=target)
            with opened(name, source) as original, opened(name, target) as copy:
                for inner in os.listdir(original):
                    self._copy((*parts, inner), original, copy, (*place, name))
                if not entry.has_exact_mode:
                    inherited = os.fstat(copy).st_mode & stat.S_ISGID
                    mode = (mode & ~stat.S_ISGID) | inherited
        else:
            if staged.st_nlink > 1:
                is_linked = self._link_to_first_copy(staged.st_ino, (*place, name), target)
                if is_linked:
                    return
            _copy_content(name, source, target)

        if entry.owner:
            os.chown(name, *entry.owner, dir_fd=target, follow_symlinks=False)
        if entry.kind != "link":
            os.chmod(name, mode, dir_fd=target)
        os.utime(name, ns=(staged.st_atime_ns, staged.st_mtime_ns), dir_fd=target, follow_symlinks=False)

    def _link_to_first_copy(self, inode: int, place: Parts, target: int) -> bool:
        """Return False if this is the first copy, or if no link to that can be made."""
        first = self._first_copies.setdefault(inode, place)
        if first == place:
            return False

        with contextlib.suppress(OSError), _opened_below(self._root, first[:-1]) as directory:
            status = stat_if_present(first[-1], directory)
            if status and stat.S_ISREG(status.st_mode):
                os.link(first[-1], place[-1], src_dir_fd=directory, dst_dir_fd=target, follow_symlinks=False)
                return True
        return False

    def _rename(self, directory: Parts, names: list[str], holder: str) -> bool:
        """Put the names in place. Return False on meeting something that calls for a new plan."""
        with _opened_below(self._root, directory) as old, self._opened_source(directory, holder, old) as new:
            for name in names:
                try:
                    # Were it empty, the rename would replace a directory that a step beside this one has just made.
                    existing = stat_if_present(name, old)
                    if existing and stat.S_ISDIR(existing.st_mode):
                        return False
                    os.rename(name, name, src_dir_fd=new, dst_dir_fd=old)
                except OSError as error:
                    if error.errno == errno.EXDEV and not holder:
                        # The directory is on a bind mount of the same disk.
                        self._out_of_reach.add(directory)
                        return False
                    if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
                        return False
                    path = self._target.joinpath(*directory, name)
                    raise OSError(error.errno, error.strerror, str(path)) from error
                self._changed = True
        return True

    def _opened_source(self, directory: Parts, holder: str, old: int) -> contextlib.AbstractContextManager[int]:
        if holder:
            return opened_private(holder, old)
        return _opened_below(self._top, directory)

    def _sync(self, directories: list[Parts]) -> None:
        synced_devices = set()
        for directory in directories:
            with _opened_below(self._root, directory) as fd:
                device = os.fstat(fd).st_dev
                if device not in synced_devices:
                    sync_filesystem(fd)
                    synced_devices.add(device)

    def _discard(self, directory: Parts, name: str) -> None:
        with contextlib.suppress(FileNotFoundError), _opened_below(self._root, directory) as fd:
            _remove(name, fd)


def _creation_defaults(directory: int) -> object:
    """Return all that a new file takes from the directory that it is made in."""
    status = os.fstat(directory)
    labels = {}
    for name in (SELINUX_LABEL, "system.posix_acl_default"):
        with contextlib.suppress(OSError):  # The label may be absent, or not supported here.
            labels[name] = os.getxattr(directory, name)
    group = status.st_gid if status.st_mode & stat.S_ISGID else None
    return status.st_dev, group, labels


def stat_if_present(name: str, directory: int) -> os.stat_result | None:
    try:
        return os.stat(name, dir_fd=directory, follow_symlinks=False)
    except FileNotFoundError:
        return None


def _copy_content(name: str, source: int, target: int) -> None:
    with opened(name, source, _FILE) as original, opened(name, target, _NEW_FILE) as copy:
        while os.sendfile(copy, original, None, _COPY_BYTES):
            pass


def _remove(name: str, directory: int) -> None:
    if not stat.S_ISDIR(os.stat(name, dir_fd=directory, follow_symlinks=False).st_mode):
        os.unlink(name, dir_fd=directory)
        return
    with opened(name, directory) as inside:
        for inner in os.listdir(inside):
            _remove(inner, inside)
    os.rmdir(name, dir_fd=directory)


@contextlib.contextmanager
def opened(name: str, directory: int | None, flags: int = _DIRECTORY) -> Iterator[int]:
    fd = os.open(name, flags, 0o600, dir_fd=directory)
    try:
        yield fd
    finally:
        os.close(fd)


@contextlib.contextmanager
def opened_private(name: str, directory: int | None) -> Iterator[int]:
    """Open a directory that we have made, where another user may be able to swap it for one of theirs."""
    with opened(name, directory) as fd:
        if os.fstat(fd).st_uid != os.geteuid():
            raise unsafe(f"{name} was replaced by another user")
        yield fd


@contextlib.contextmanager
def _opened_below(root: int, parts: Parts) -> Iterator[int]:
    with contextlib.ExitStack() as stack:
        for part in parts:
            root = stack.enter_context(opened(part, root))
        yield root
