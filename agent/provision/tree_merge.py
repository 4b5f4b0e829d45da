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


class Entry(NamedTuple):
    """What the staged file cannot tell: which of its attributes were asked for, and which it only happened to get."""

    kind: str  # directory, file or link
    owner: tuple[int, int] | None
    takes_over: bool = False  # the mode and owner of a file that it replaces
    has_exact_mode: bool = False  # so a directory does not inherit setgid
    is_secret: bool = False


def unsafe(message: str) -> AgentError:
    return AgentError("unsafe_path", message, "nothing was written; mend the source, or choose another `to`")


def merge(top: int, stage: int, target: Path, entries: dict[Parts, Entry]) -> bool:
    """Tells whether anything changed. `top` is the tree, and `stage` the directory that holds it."""
    with opened(str(target), None) as root, opened("..", stage) as home:
        return _Merge(top, root, target, entries, _heritage(home)).run()


class _Merge:
    """It finds every clash and makes every copy before the first rename, so a failure changes nothing."""

    def __init__(self, top: int, root: int, target: Path, entries: dict[Parts, Entry], heritage: object) -> None:
        self._top, self._root, self._target, self._entries = top, root, target, entries
        self._staged_heritage = heritage
        self._mount_points = {mount.point for mount in mounted()}
        self._out_of_reach: set[Parts] = set()  # directories that refused a rename from the stage
        self._copies: dict[int, Parts] = {}  # of files with several names: by inode, where the first copy is
        self._changed = False

    def run(self) -> bool:
        while not self._attempt():
            self._copies.clear()
        return self._changed

    def _attempt(self) -> bool:
        """False if it met something that calls for a new plan."""
        moves: dict[Parts, list[str]] = {}
        self._plan(self._top, self._root, (), moves)
        with contextlib.ExitStack() as cleanup:
            holders = {directory: self._prepare(directory, names, cleanup) for directory, names in moves.items()}
            copied = [directory for directory, holder in holders.items() if holder]
            self._sync(copied)
            finished = all(self._rename(directory, names, holders[directory]) for directory, names in moves.items())
            self._sync(copied)
        return finished

    def _plan(self, new: int, old: int, above: Parts, moves: dict[Parts, list[str]]) -> None:
        for name in os.listdir(new):
            parts, found = (*above, name), _look(name, old)
            if found:
                self._refuse_other_kind(parts, found)
            if found and stat.S_ISDIR(found.st_mode):
                with opened(name, new) as inner_new, opened(name, old) as inner_old:
                    self._plan(inner_new, inner_old, parts, moves)
            elif not (found and self._is_same(parts, new, old, found)):
                if found and str(path := self._target.joinpath(*parts)) in self._mount_points:
                    raise unsafe(f"{path} is a mount point, which cannot be replaced")
                moves.setdefault(above, []).append(name)

    def _refuse_other_kind(self, parts: Parts, found: os.stat_result) -> None:
        kind = self._entries[parts].kind
        if (kind == "directory") == stat.S_ISDIR(found.st_mode):
            return
        path = self._target.joinpath(*parts)
        if stat.S_ISLNK(found.st_mode):
            raise unsafe(f"{path} is a link, and only root's links to directories inside {self._target} are followed")
        there = "directory" if stat.S_ISDIR(found.st_mode) else "file"
        raise unsafe(f"{path} is a {there}, where the source has a {kind}")

    def _is_same(self, parts: Parts, new: int, old: int, found: os.stat_result) -> bool:
        name, entry = parts[-1], self._entries[parts]
        wanted = entry.owner or (-1, -1)
        if entry.takes_over and stat.S_ISREG(found.st_mode):
            self._entries[parts] = entry._replace(owner=files.completed_owner(wanted, found))
            with opened(name, new, _FILE) as ours:
                mode = files.default_mode(found, is_secret=entry.is_secret)
                files.set_attributes(ours, self._entries[parts].owner, mode, sync=False)
        made = os.stat(name, dir_fd=new, follow_symlinks=False)
        if made.st_mode != found.st_mode or files.completed_owner(wanted, found) != (found.st_uid, found.st_gid):
            return False
        if entry.kind == "link":
            return os.readlink(name, dir_fd=new) == os.readlink(name, dir_fd=old)
        with opened(name, new, _FILE) as ours, opened(name, old, _FILE) as theirs:
            return files.same_content(ours, theirs)

    def _prepare(self, directory: Parts, names: list[str], cleanup: contextlib.ExitStack) -> str:
        """Returns the name of a private directory there that holds copies, if the staged files will not do."""
        with _opened_below(self._root, directory) as old, _opened_below(self._top, directory) as new:
            if directory not in self._out_of_reach and _heritage(old) == self._staged_heritage:
                self._keep_labels(directory, names, old, new)
                return ""
            # Made there, each gets from the kernel the group, the ACL and the label that belong there.
            holder = cleanup.enter_context(scratch_name(self._target.joinpath(*directory), str(self._target))).name
            self._discard(directory, holder)  # what a power cut left
            cleanup.callback(self._discard, directory, holder)
            os.mkdir(holder, 0o700, dir_fd=old)
            with opened_private(holder, old) as copies:
                for name in names:
                    self._copy((*directory, name), new, copies, (*directory, holder))
                self._keep_labels(directory, names, old, copies)
            return holder

    def _keep_labels(self, directory: Parts, names: list[str], old: int, new: int) -> None:
        for name in names:
            entry, found = self._entries[(*directory, name)], _look(name, old)
            if entry.kind == "file" and found and stat.S_ISREG(found.st_mode):
                with opened(name, old, _FILE) as theirs, opened(name, new, _FILE) as ours:
                    copy_labels(theirs, ours, with_acl=entry.takes_over)
                    if entry.takes_over:  # an ACL brings the old file's mode with it
                        os.fchmod(ours, files.default_mode(found, is_secret=entry.is_secret))

    def _copy(self, parts: Parts, source: int, target: int, place: Parts) -> None:
        """`place` is where `target` is, below the root."""
        name, entry = parts[-1], self._entries[parts]
        found = os.stat(name, dir_fd=source, follow_symlinks=False)
        mode = stat.S_IMODE(found.st_mode)
        if entry.kind == "link":
            os.symlink(os.readlink(name, dir_fd=source), name, dir_fd=target)
        elif entry.kind == "directory":
            os.mkdir(name, 0o700, dir_fd=target)
            with opened(name, source) as original, opened(name, target) as copy:
                for inner in os.listdir(original):
                    self._copy((*parts, inner), original, copy, (*place, name))
                if not entry.has_exact_mode:
                    mode = mode & ~stat.S_ISGID | os.fstat(copy).st_mode & stat.S_ISGID
        elif found.st_nlink > 1 and self._link_to_first_copy(found.st_ino, (*place, name), target):
            return
        else:
            _copy_content(name, source, target)
        if entry.owner:
            os.chown(name, *entry.owner, dir_fd=target, follow_symlinks=False)
        if entry.kind != "link":
            os.chmod(name, mode, dir_fd=target)
        os.utime(name, ns=(found.st_atime_ns, found.st_mtime_ns), dir_fd=target, follow_symlinks=False)

    def _link_to_first_copy(self, inode: int, place: Parts, target: int) -> bool:
        first = self._copies.setdefault(inode, place)
        if first != place:
            with contextlib.suppress(OSError), _opened_below(self._root, first[:-1]) as directory:
                if (found := _look(first[-1], directory)) and stat.S_ISREG(found.st_mode):
                    os.link(first[-1], place[-1], src_dir_fd=directory, dst_dir_fd=target, follow_symlinks=False)
                    return True
        return False

    def _rename(self, directory: Parts, names: list[str], holder: str) -> bool:
        with (
            _opened_below(self._root, directory) as old,
            opened_private(holder, old) if holder else _opened_below(self._top, directory) as new,
        ):
            for name in names:
                try:
                    # Were it empty, the rename would replace a directory that a step beside this one has just made.
                    if (found := _look(name, old)) and stat.S_ISDIR(found.st_mode):
                        return False
                    os.rename(name, name, src_dir_fd=new, dst_dir_fd=old)
                except OSError as error:
                    if error.errno == errno.EXDEV and not holder:  # a bind mount of the same disk
                        self._out_of_reach.add(directory)
                    elif error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                        raise OSError(
                            error.errno, error.strerror, str(self._target.joinpath(*directory, name))
                        ) from error
                    return False
                self._changed = True
        return True

    def _sync(self, directories: list[Parts]) -> None:
        done = set()
        for directory in directories:
            with _opened_below(self._root, directory) as fd:
                if (device := os.fstat(fd).st_dev) not in done:
                    sync_filesystem(fd)
                    done.add(device)

    def _discard(self, directory: Parts, name: str) -> None:
        with contextlib.suppress(FileNotFoundError), _opened_below(self._root, directory) as fd:
            _remove(name, fd)


def _heritage(directory: int) -> object:
    """All that a new file takes from the directory that it is made in."""
    found = os.fstat(directory)
    labels = {}
    for name in (SELINUX_LABEL, "system.posix_acl_default"):
        with contextlib.suppress(OSError):  # absent, or not supported here
            labels[name] = os.getxattr(directory, name)
    return found.st_dev, found.st_gid if found.st_mode & stat.S_ISGID else None, labels


def _look(name: str, directory: int) -> os.stat_result | None:
    try:
        return os.stat(name, dir_fd=directory, follow_symlinks=False)
    except FileNotFoundError:
        return None


def _copy_content(name: str, source: int, target: int) -> None:
    with opened(name, source, _FILE) as original, opened(name, target, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as copy:
        while os.sendfile(copy, original, None, 1 << 30):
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
    """A directory that we have made, where another user may be able to swap it for one of theirs."""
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
