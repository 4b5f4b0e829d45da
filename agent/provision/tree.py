"""Makes many files in private and puts them in place together, none of them outside the target."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from agent.errors import AgentError
from agent.host import files
from agent.host.durable import adopt, scratch_name, sync_filesystem
from agent.provision.tree_merge import Entry, Parts, merge, opened, opened_private, unsafe

_TOP = "tree"


def safe_parts(name: str, *, may_be_absolute: bool = False) -> Parts:
    parts = tuple(part for part in name.split("/") if part not in ("", "."))
    is_wrongly_absolute = name.startswith("/") and not may_be_absolute
    if is_wrongly_absolute or ".." in parts or "\0" in name:
        raise unsafe(f'"{name}" would land outside the target directory')
    return parts


@contextlib.contextmanager
def staged_tree(target: Path, owner: tuple[int, int] | None) -> Iterator[Tree]:
    """Make a private tree on the target's disk. Until it is committed, the target is as it was."""
    real = files.resolve(target)
    if real.exists() and not real.is_dir():
        raise AgentError("step_failed", f"{real} is not a directory", "choose another `to`")

    with scratch_name(files.nearest_directory(real), str(real)) as stage:
        shutil.rmtree(stage, ignore_errors=True)
        stage.mkdir(0o700)
        # Everything goes through this descriptor, in case the directory's owner swaps the name for a link.
        with opened_private(str(stage), None) as fd:
            try:
                yield Tree(real, target, fd, owner)
            except OSError as error:
                _name_final_paths(error, real)
                raise
            finally:
                shutil.rmtree(stage, ignore_errors=True)


def _name_final_paths(error: OSError, target: Path) -> None:
    """Make the error name a staged file by the path that the user knows."""
    for attribute in ("filename", "filename2"):
        path = getattr(error, attribute)
        if isinstance(path, str) and path.startswith(f"{_TOP}/"):
            final_path = target / path.removeprefix(f"{_TOP}/")
            setattr(error, attribute, str(final_path))


class Tree:
    def __init__(self, target: Path, as_given: Path, stage: int, owner: tuple[int, int] | None) -> None:
        self.paths = (target, as_given)
        self._target = target
        self._stage = stage
        self._owner = owner
        self._entries: dict[Parts, Entry] = {}
        # This maps each directory's name in the source to its real place.
        self._directories: dict[Parts, Parts] = {(): ()}
        self._directory_times: dict[Parts, int] = {}
        self._lock = threading.RLock()
        self._make_directory((), 0o755)

    def add_directory(self, parts: Parts, mode: int) -> None:
        self._make_directory(self._real_directory(parts), mode)

    @contextlib.contextmanager
    def add_file(self, parts: Parts, mode: int | None, modified: int | None = None) -> Iterator[int]:
        """Open a new file to fill. With no mode, it takes the mode and owner of a file that it replaces.

        `modified` is its time, in nanoseconds.
        """
        with self._lock:
            path = self._claim(self._real(parts), Entry("file", self._owner, takes_over=mode is None))
            fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=self._stage)
        try:
            yield fd
            if self._owner:
                os.fchown(fd, *self._owner)
            if mode is not None:
                os.fchmod(fd, mode)
            if modified is not None:
                with contextlib.suppress(OverflowError):
                    os.utime(fd, ns=(time.time_ns(), modified))
        finally:
            os.close(fd)

    def adopt(self, parts: Parts, fd: int, other: Path) -> None:
        """Fill a file that `add_file` has opened with the content of another private file, which is then gone."""
        with self._lock:
            path = _path(self._added(parts))
        adopt(other, fd, path, self._stage)

    def mark_secret(self, parts: Parts) -> None:
        """Close a file that was added to others, even if it takes over the mode of one that was not."""
        with self._lock:
            parts = self._added(parts)
            self._entries[parts] = self._entries[parts]._replace(is_secret=True)

    def add_link(self, parts: Parts, destination: str) -> None:
        path = self._claim(self._real(parts), Entry("link", self._owner))
        os.symlink(destination, path, dir_fd=self._stage)
        self._own(path, self._owner)

    def add_hard_link(self, parts: Parts, original: Parts) -> None:
        new = self._real(parts)
        old = self._real(original)
        entry = self._entries.get(old)
        if entry is None or entry.kind == "directory":
            raise unsafe(f"{_quoted(parts)} is a hard link to {_quoted(original)}, which is not a file in the archive")
        if new != old:
            path = self._claim(new, entry)
            os.link(_path(old), path, src_dir_fd=self._stage, dst_dir_fd=self._stage, follow_symlinks=False)

    def set_attributes(self, parts: Parts, owner: tuple[int, int] | None, mode: int) -> None:
        """Set those of an entry that was added. Its owner keeps the access that the commit needs."""
        parts = self._added(parts)
        entry = self._entries[parts]
        self._entries[parts] = entry._replace(owner=owner or entry.owner, has_exact_mode=True)
        self._own(_path(parts), owner)
        if entry.kind != "link":
            owner_access = 0o400 if entry.kind == "file" else 0o700
            os.chmod(_path(parts), mode | owner_access, dir_fd=self._stage)

    def set_time(self, parts: Parts, modified: int) -> None:
        """Set an added entry's time, in nanoseconds. A directory's waits until nothing more is put in it."""
        parts = self._added(parts)
        if self._entries[parts].kind == "directory":
            self._directory_times[parts] = modified
        else:
            self._touch(parts, modified)

    def entry_count(self) -> int:
        """Count the files, links and directories below the top."""
        return len(self._entries) - 1

    def free_bytes(self) -> int:
        disk = os.fstatvfs(self._stage)
        return disk.f_bavail * disk.f_frsize

    def commit(self) -> bool:
        """Put the tree in place, and tell whether anything changed.

        A directory that was there keeps its owner, its mode and its other files.
        """
        for parts, modified in self._directory_times.items():
            self._touch(parts, modified)
        sync_filesystem(self._stage)
        changed = self._become_the_target()
        if not changed:
            with opened(_TOP, self._stage) as top:
                changed = merge(top, self._stage, self._target, self._entries)
        if changed:
            sync_filesystem(self._stage)
        return changed

    def _become_the_target(self) -> bool:
        files.make_parents(self._target, self._owner)
        if self._target.exists():
            return False
        try:
            os.rename(_TOP, self._target, src_dir_fd=self._stage)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            return False  # A step beside this one was quicker.
        return True

    def _real(self, parts: Parts) -> Parts:
        return (*self._real_directory(parts[:-1]), *parts[-1:])

    def _added(self, parts: Parts) -> Parts:
        """Find the real place of an entry that was added."""
        place = self._real(parts)
        if place in self._entries:
            return place
        return self._real_directory(parts)

    def _real_directory(self, parts: Parts) -> Parts:
        """Follow the host's own links, such as lib -> usr/lib. The merge then has none to follow, and never does."""
        if parts not in self._directories:
            place = self._real(parts)
            if place not in self._entries:
                place = self._behind_link(place)
            self._directories[parts] = place
        return self._directories[parts]

    def _behind_link(self, parts: Parts) -> Parts:
        """A link is followed only if root made it, and it leads to a directory inside the target."""
        path = self._target.joinpath(*parts)
        with contextlib.suppress(OSError, AgentError):
            status = path.lstat()
            is_trusted_link = stat.S_ISLNK(status.st_mode) and status.st_uid in (0, os.geteuid())
            if is_trusted_link:
                real = files.resolve(path)
                if real.is_dir() and real.is_relative_to(self._target):
                    return real.relative_to(self._target).parts
        return parts

    def _make_directory(self, parts: Parts, mode: int) -> None:
        path = _path(parts)
        entry = self._entries.get(parts)
        if entry is None or entry.kind != "directory":
            self._claim(parts, Entry("directory", self._owner))
            os.mkdir(path, 0o700, dir_fd=self._stage)
            self._own(path, self._owner)

        inherited = os.stat(path, dir_fd=self._stage).st_mode & stat.S_ISGID
        os.chmod(path, mode | 0o700 | inherited, dir_fd=self._stage)

    def _claim(self, parts: Parts, entry: Entry) -> str:
        """Make way for a new entry, and return its path. We made all that is in the stage, so we know its links."""
        if parts:
            parent = parts[:-1]
            if parent not in self._entries:
                self._make_directory(parent, 0o755)
            parent_kind = self._entries[parent].kind
            if parent_kind != "directory":
                raise unsafe(f"{_quoted(parts)} would be written through a {parent_kind}")

        if earlier := self._entries.get(parts):
            if "directory" in (earlier.kind, entry.kind):
                raise unsafe(f"{_quoted(parts)} is both a {earlier.kind} and a {entry.kind}")
            os.unlink(_path(parts), dir_fd=self._stage)

        self._entries[parts] = entry
        return _path(parts)

    def _own(self, path: str, owner: tuple[int, int] | None) -> None:
        if owner:
            os.chown(path, *owner, dir_fd=self._stage, follow_symlinks=False)

    def _touch(self, parts: Parts, modified: int) -> None:
        with contextlib.suppress(OverflowError):
            os.utime(_path(parts), ns=(time.time_ns(), modified), dir_fd=self._stage, follow_symlinks=False)


def _path(parts: Parts) -> str:
    return "/".join((_TOP, *parts))


def _quoted(parts: Parts) -> str:
    name = "/".join(parts)
    return f'"{name}"'
