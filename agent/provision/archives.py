"""Unpacks an archive into a staged tree, as tar and unzip would. docs/archives.md lists where it differs."""

from __future__ import annotations

import contextlib
import functools
import grp
import os
import pwd
import stat
from typing import IO, Callable

from agent.deadline import Deadline
from agent.errors import AgentError
from agent.host.durable import start_writeback
from agent.provision.archive_formats import LONGEST_LINK, Member, Unreadable, members
from agent.provision.tree import Tree, safe_parts
from agent.provision.tree_merge import Parts, unsafe
from agent.writing import write_all

DEEPEST_PATH = 200
_WRITEBACK_BYTES = 8 << 20
_ID_LIMIT = 1 << 32
_FORMATS = "it must be a whole zip, or a tar that is plain or packed by gzip, bzip2, xz or zstd"

BeforeWrite = Callable[[int], None]  # It is told of each block's bytes, and of each member as 0. It may wait.


def extract(
    archive: IO[bytes],
    name: str,
    tree: Tree,
    strip: int,
    mode: int | None,
    deadline: Deadline,
    *,
    exact: bool = False,
    before_write: BeforeWrite = lambda byte_count: None,
) -> None:
    """`mode` is for the files, each of which keeps its execute bits. `exact` keeps whole modes, and owners."""
    has_one_top = functools.cache(lambda: _has_one_top_directory(archive, deadline))
    placement = _Placement(tree, strip, has_one_top)
    try:
        for member in members(archive, deadline):
            before_write(0)
            parts = placement.place(member)
            if len(parts) > DEEPEST_PATH:
                raise unsafe(f"a path in {name} is more than {DEEPEST_PATH} directories deep")

            if parts and member.kind == "hard link":
                original = member._replace(name=member.link)
                tree.add_hard_link(parts, placement.place(original))
                continue

            if parts:
                _add(tree, parts, member, mode, deadline, before_write)
            if exact and (parts or placement.is_the_top(member)):
                tree.set_attributes(parts, _local_owner(member), member.mode & 0o7777)
    except Unreadable as error:
        raise AgentError("bad_archive", f"cannot unpack {name}: {error}", _FORMATS) from error

    if not tree.entry_count():
        message = f"nothing is left of {name} after strip: {strip}" if strip else f"{name} is empty"
        raise AgentError("bad_archive", message, "list the archive, and check `strip`")


class _Placement:
    """Decides where in the tree each member goes."""

    def __init__(self, tree: Tree, strip: int, has_one_top: Callable[[], bool]) -> None:
        self._strip = strip
        self._has_one_top = has_one_top
        self._targets = [path.parts[1:] for path in tree.paths]

    def place(self, member: Member) -> Parts:
        parts = safe_parts(member.name, may_be_absolute=True)
        if not self._strip:
            is_absolute = member.name.startswith("/")
            return self._place_absolute(parts, member) if is_absolute else parts

        # tar counts the `.` of `./name` as a directory. Where there is one top directory, that is the one meant.
        as_written = [part for part in member.name.split("/") if part]
        strips_a_dot = "." in as_written[: self._strip]
        if strips_a_dot and not self._has_one_top():
            return tuple(part for part in as_written[self._strip :] if part != ".")
        return parts[self._strip :]

    def is_the_top(self, member: Member) -> bool:
        """Tell whether the member stands for the target itself, as `./` does."""
        parts = safe_parts(member.name, may_be_absolute=True)
        if member.kind != "directory" or self._strip:
            return False
        if member.name.startswith("/"):
            return parts in self._targets
        return not parts

    def _place_absolute(self, parts: Parts, member: Member) -> Parts:
        for target in self._targets:
            is_inside_target = parts[: len(target)] == target
            if is_inside_target:
                return parts[len(target) :]
            is_above_target = target[: len(parts)] == parts
            if is_above_target and member.kind == "directory":
                return ()

        # unzip ends in error here, where tar drops the slash and goes on.
        if member.zipped:
            raise unsafe(f'"{member.name}" would land outside the target directory')
        return parts


def _has_one_top_directory(archive: IO[bytes], deadline: Deadline) -> bool:
    """This reads the archive a second time, in the middle of the first reading, so it puts the position back."""
    position = archive.tell()
    tops = set()
    try:
        for member in members(archive, deadline):
            parts = safe_parts(member.name, may_be_absolute=True)
            # macOS keeps a directory's attributes beside it, under a name that starts with `._`.
            if not parts or parts[0].startswith("._"):
                continue

            tops.add(parts[0])
            is_file_at_top = len(parts) == 1 and member.kind != "directory"
            if len(tops) > 1 or is_file_at_top:
                return False
        return True
    finally:
        archive.seek(position)


def _add(
    tree: Tree, parts: Parts, member: Member, mode: int | None, deadline: Deadline, before_write: BeforeWrite
) -> None:
    # Setuid and writing for others are dropped: what the builder's umask allowed is no rule for a server.
    permissions = member.mode & 0o755
    if member.kind == "directory":
        tree.add_directory(parts, permissions)
        tree.set_time(parts, member.modified)
    elif member.kind == "link":
        has_valid_length = 0 < len(member.link) <= LONGEST_LINK
        if not has_valid_length or "\0" in member.link:
            raise Unreadable(f'the link "{member.name}" has no valid target')
        tree.add_link(parts, member.link)
        tree.set_time(parts, member.modified)
    elif member.kind == "file":
        with tree.add_file(parts, _file_mode(permissions, mode) | stat.S_IRUSR, member.modified) as fd:
            _write_content(fd, member, deadline, before_write)
    else:
        raise unsafe(f'"{member.name}" is a device or a pipe')


def _file_mode(in_archive: int, wanted: int | None) -> int:
    """A file that is executable in the archive stays so, for all whom the wanted mode lets read it."""
    if wanted is None:
        return in_archive
    is_executable = in_archive & 0o111
    if not is_executable:
        return wanted
    execute_bits = (wanted & 0o444) >> 2
    return wanted | execute_bits


def _write_content(fd: int, member: Member, deadline: Deadline, before_write: BeforeWrite) -> None:
    size = 0
    flushed_size = 0
    for block in member.blocks():
        deadline.check()
        is_hole = member.sparse and block.count(0) == len(block)
        if is_hole:
            end = os.lseek(fd, len(block), os.SEEK_CUR)
            os.ftruncate(fd, end)
        else:
            before_write(len(block))
            write_all(fd, block)

        size += len(block)
        if size - flushed_size >= _WRITEBACK_BYTES:
            start_writeback(fd, flushed_size, size - flushed_size)
            flushed_size = size


def _local_owner(member: Member) -> tuple[int, int] | None:
    """As with tar, only root keeps owners, and a name that this host knows wins over the number."""
    if not member.owner or os.geteuid() != 0:
        return None

    user, uid, group, gid = member.owner
    with contextlib.suppress(KeyError, ValueError):
        uid = pwd.getpwnam(user).pw_uid
    with contextlib.suppress(KeyError, ValueError):
        gid = grp.getgrnam(group).gr_gid

    if not all(-1 <= number < _ID_LIMIT for number in (uid, gid)):
        raise Unreadable(f'"{member.name}" has the impossible owner {uid}:{gid}')
    return uid, gid
