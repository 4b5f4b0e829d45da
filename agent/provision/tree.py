"""Many files put in place together, none of them outside the target and none through a link."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
import threading
from collections.abc import Iterator
from pathlib import Path

from agent.errors import AgentError
from agent.host import files
from agent.host.durable import make_directories, scratch_name, sync_filesystem

_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_TOP = "tree"
_CROSSING = ".bootstrap-agent-crossing"
Parts = tuple[str, ...]


def safe_parts(name: str) -> Parts:
    parts = tuple(part for part in name.split("/") if part not in ("", "."))
    if name.startswith("/") or ".." in parts or "\0" in name:
        raise unsafe(f'"{name}" would land outside the target directory')
    return parts


def unsafe(message: str) -> AgentError:
    return AgentError("unsafe_path", message, "nothing was written; mend the source, or choose another `to`")


@contextlib.contextmanager
def staged_tree(target: Path, owner: tuple[int, int] | None) -> Iterator[Tree]:
    """A private tree on the target's disk. Until it is committed, the target is as it was."""
    target = files.resolve(target)
    if target.exists() and not target.is_dir():
        raise AgentError("step_failed", f"{target} is not a directory", "choose another `to`")
    with scratch_name(files.nearest_directory(target), str(target)) as stage:
        shutil.rmtree(stage, ignore_errors=True)
        stage.mkdir(0o700)
        # Everything goes through this descriptor, in case the directory's owner swaps the name for a link.
        with _opened(str(stage), None) as fd:
            try:
                if os.fstat(fd).st_uid != os.geteuid():
                    raise unsafe(f"{stage} was replaced by another user")
                yield Tree(target, fd, owner)
            finally:
                shutil.rmtree(stage, ignore_errors=True)


class Tree:
    def __init__(self, target: Path, stage: int, owner: tuple[int, int] | None) -> None:
        self._target, self._stage, self._owner = target, stage, owner
        self._kinds: dict[Parts, str] = {}
        self._modeless: set[Parts] = set()
        self._owned: set[Parts] = set()
        self._lock = threading.RLock()
        self.add_directory((), 0o755)

    def add_directory(self, parts: Parts, mode: int) -> None:
        if self._kinds.get(parts) != "directory":
            os.mkdir(self._claim(parts, "directory"), 0o700, dir_fd=self._stage)
            self._own(parts)
        os.chmod(_path(parts), mode | 0o700, dir_fd=self._stage)

    @contextlib.contextmanager
    def add_file(self, parts: Parts, mode: int | None) -> Iterator[int]:
        """An open file to fill. With no mode, it takes the mode and owner of a file that it replaces."""
        with self._lock:
            fd = os.open(self._claim(parts, "file"), os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=self._stage)
        try:
            yield fd
            if self._owner:
                os.fchown(fd, *self._owner)
            if mode is None:
                self._modeless.add(parts)
            else:
                os.fchmod(fd, mode)
        finally:
            os.close(fd)

    def add_link(self, parts: Parts, destination: str) -> None:
        os.symlink(destination, self._claim(parts, "link"), dir_fd=self._stage)
        self._own(parts)

    def add_hard_link(self, parts: Parts, original: Parts) -> None:
        if self._kinds.get(original) != "file":
            raise unsafe(
                f'"{"/".join(parts)}" is a hard link to "{"/".join(original)}", which is not a file in the archive'
            )
        if parts != original:
            os.link(_path(original), self._claim(parts, "file"), src_dir_fd=self._stage, dst_dir_fd=self._stage)

    def set_attributes(self, parts: Parts, owner: tuple[int, int] | None, mode: int) -> None:
        """For an entry that was added. Its owner keeps the access that the commit needs."""
        if owner:
            os.chown(_path(parts), *owner, dir_fd=self._stage, follow_symlinks=False)
            self._owned.add(parts)
        if self._kinds[parts] != "link":
            os.chmod(_path(parts), mode | (0o400 if self._kinds[parts] == "file" else 0o700), dir_fd=self._stage)

    def is_empty(self) -> bool:
        return len(self._kinds) == 1

    def commit(self) -> bool:
        """Tells whether anything changed. A directory that was there keeps its owner, its mode and its other files."""
        sync_filesystem(self._stage)
        if self._target.exists():
            with _opened(_TOP, self._stage) as new, _opened(str(self._target), None) as old:
                self._merge(new, old, (), trial=True)
                changed = self._merge(new, old, (), trial=False)
        else:
            make_directories(self._target.parent)
            os.rename(_TOP, self._target, src_dir_fd=self._stage)
            changed = True
        if changed:
            sync_filesystem(self._stage)
        return changed

    def _claim(self, parts: Parts, kind: str) -> str:
        """Make way for a new entry. We made all that is in the stage, so we know where its links are."""
        if parts and self._kinds.get(parts[:-1]) != "directory":
            if parts[:-1] in self._kinds:
                raise unsafe(f'"{"/".join(parts)}" would be written through a {self._kinds[parts[:-1]]}')
            self.add_directory(parts[:-1], 0o755)
        if earlier := self._kinds.get(parts):
            if "directory" in (earlier, kind):
                raise unsafe(f'"{"/".join(parts)}" is both a {earlier} and a {kind}')
            os.unlink(_path(parts), dir_fd=self._stage)
        self._kinds[parts] = kind
        return _path(parts)

    def _own(self, parts: Parts) -> None:
        if self._owner:
            os.chown(_path(parts), *self._owner, dir_fd=self._stage, follow_symlinks=False)

    def _merge(self, new: int, old: int, above: Parts, *, trial: bool) -> bool:
        """A trial only looks for clashes, so that one is found before the first file is moved."""
        changed = False
        for name in os.listdir(new):
            parts = (*above, name)
            try:
                found: os.stat_result | None = os.stat(name, dir_fd=old, follow_symlinks=False)
            except FileNotFoundError:
                found = None
            if found and (self._kinds[parts] == "directory") != stat.S_ISDIR(found.st_mode):
                there = {stat.S_IFDIR: "directory", stat.S_IFLNK: "link"}.get(stat.S_IFMT(found.st_mode), "file")
                raise unsafe(
                    f"{self._target.joinpath(*parts)} is a {there}, where the source has a {self._kinds[parts]}"
                )
            if found and stat.S_ISDIR(found.st_mode):
                with _opened(name, new) as inner_new, _opened(name, old) as inner_old:
                    changed |= self._merge(inner_new, inner_old, parts, trial=trial)
            elif not trial and not (found and self._is_same(parts, new, old, found)):
                _move(name, new, old)
                changed = True
        return changed

    def _is_same(self, parts: Parts, new: int, old: int, found: os.stat_result) -> bool:
        name = parts[-1]
        if self._kinds[parts] == "link":
            return stat.S_ISLNK(found.st_mode) and os.readlink(name, dir_fd=new) == os.readlink(name, dir_fd=old)
        if not stat.S_ISREG(found.st_mode):
            return False
        with (
            _opened(name, new, os.O_RDONLY) as ours,
            _opened(name, old, os.O_RDONLY | os.O_NOFOLLOW) as theirs,
        ):
            if parts in self._modeless:
                files.set_attributes(
                    ours, self._owner or (found.st_uid, found.st_gid), stat.S_IMODE(found.st_mode), sync=False
                )
            made = os.fstat(ours)
            has_owner = self._owner or parts in self._owned
            same_owner = not has_owner or (made.st_uid, made.st_gid) == (found.st_uid, found.st_gid)
            return same_owner and made.st_mode == found.st_mode and files.same_content(ours, theirs)


def _move(name: str, new: int, old: int) -> None:
    try:
        os.rename(name, name, src_dir_fd=new, dst_dir_fd=old)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        # Something is mounted below the target. The copy takes its place in one step too.
        with contextlib.suppress(FileNotFoundError):
            _remove(_CROSSING, old)
        _copy(name, new, _CROSSING, old)
        sync_filesystem(old)
        os.rename(_CROSSING, name, src_dir_fd=old, dst_dir_fd=old)
        os.fsync(old)


def _copy(name: str, source: int, new_name: str, target: int) -> None:
    found = os.stat(name, dir_fd=source, follow_symlinks=False)
    if stat.S_ISLNK(found.st_mode):
        os.symlink(os.readlink(name, dir_fd=source), new_name, dir_fd=target)
        os.chown(new_name, found.st_uid, found.st_gid, dir_fd=target, follow_symlinks=False)
        return
    is_directory = stat.S_ISDIR(found.st_mode)
    if is_directory:
        os.mkdir(new_name, 0o700, dir_fd=target)
    flags = _DIRECTORY if is_directory else os.O_WRONLY | os.O_CREAT | os.O_EXCL
    with _opened(name, source, os.O_RDONLY) as original, _opened(new_name, target, flags) as copy:
        for inner in os.listdir(original) if is_directory else ():
            _copy(inner, original, inner, copy)
        while not is_directory and os.sendfile(copy, original, None, 1 << 30):
            pass
        os.fchown(copy, found.st_uid, found.st_gid)
        os.fchmod(copy, stat.S_IMODE(found.st_mode))
        os.utime(copy, ns=(found.st_atime_ns, found.st_mtime_ns))


def _remove(name: str, directory: int) -> None:
    if not stat.S_ISDIR(os.stat(name, dir_fd=directory, follow_symlinks=False).st_mode):
        os.unlink(name, dir_fd=directory)
        return
    with _opened(name, directory) as inside:
        for inner in os.listdir(inside):
            _remove(inner, inside)
    os.rmdir(name, dir_fd=directory)


def _path(parts: Parts) -> str:
    return "/".join((_TOP, *parts))


@contextlib.contextmanager
def _opened(name: str, directory: int | None, flags: int = _DIRECTORY) -> Iterator[int]:
    fd = os.open(name, flags, 0o600, dir_fd=directory)
    try:
        yield fd
    finally:
        os.close(fd)
