"""Unpacks an archive into a staged tree, as tar and unzip would. docs/archives.md lists where it differs."""

from __future__ import annotations

import contextlib
import functools
import grp
import os
import pwd
from typing import IO, Callable

from agent.deadline import Deadline
from agent.errors import AgentError
from agent.provision.archive_formats import LONGEST_LINK, Member, Unreadable, members
from agent.provision.tree import Tree, safe_parts
from agent.provision.tree_merge import Parts, unsafe

DEEPEST_PATH = 200
_FORMATS = "it must be a whole zip, or a tar that is plain or packed by gzip, bzip2, xz or zstd"


def extract(
    archive: IO[bytes], name: str, tree: Tree, strip: int, mode: int | None, deadline: Deadline, *, exact: bool = False
) -> None:
    """`mode` is for the files, each of which keeps its execute bits. `exact` keeps whole modes, and owners."""
    try:
        names = _Names(tree, strip, functools.cache(lambda: _has_one_top_directory(archive, deadline)))
        for member in members(archive):
            deadline.check()
            parts = names.place(member)
            if len(parts) > DEEPEST_PATH:
                raise unsafe(f"a path in {name} is more than {DEEPEST_PATH} directories deep")
            if parts and member.kind == "hard link":
                tree.add_hard_link(parts, names.place(member._replace(name=member.link)))
                continue
            if parts:
                _add(tree, parts, member, mode, deadline)
            if exact and (parts or names.is_the_top(member)):
                tree.set_attributes(parts, _owner_here(member), member.mode & 0o7777)
    except Unreadable as error:
        raise AgentError("bad_archive", f"cannot unpack {name}: {error}", _FORMATS) from error
    if tree.is_empty():
        what = f"nothing is left of {name} after strip: {strip}" if strip else f"{name} is empty"
        raise AgentError("bad_archive", what, "list the archive, and check `strip`")


class _Names:
    """Where in the tree each member goes."""

    def __init__(self, tree: Tree, strip: int, has_one_top: Callable[[], bool]) -> None:
        self._strip, self._has_one_top = strip, has_one_top
        self._targets = [path.parts[1:] for path in tree.paths]

    def place(self, member: Member) -> Parts:
        parts = safe_parts(member.name, may_be_absolute=True)
        if member.name.startswith("/") and not self._strip:
            return self._place_absolute(parts, member)
        # tar counts the `.` of `./name` as a directory. Where there is one top directory, that is the one meant.
        written = [part for part in member.name.split("/") if part]
        if "." in written[: self._strip] and not self._has_one_top():
            return tuple(part for part in written[self._strip :] if part != ".")
        return parts[self._strip :]

    def is_the_top(self, member: Member) -> bool:
        """Whether it stands for the target itself, as `./` does."""
        parts = safe_parts(member.name, may_be_absolute=True)
        is_named = parts in self._targets if member.name.startswith("/") else not parts
        return is_named and member.kind == "directory" and not self._strip

    def _place_absolute(self, parts: Parts, member: Member) -> Parts:
        for target in self._targets:
            if parts[: len(target)] == target:
                return parts[len(target) :]
            if member.kind == "directory" and target[: len(parts)] == parts:  # on the way to it
                return ()
        if member.zipped:  # unzip ends in error here, where tar drops the slash and goes on
            raise unsafe(f'"{member.name}" would land outside the target directory')
        return parts


def _has_one_top_directory(archive: IO[bytes], deadline: Deadline) -> bool:
    """A second reading, in the middle of the first."""
    position, tops = archive.tell(), set()
    try:
        for member in members(archive):
            deadline.check()
            parts = safe_parts(member.name, may_be_absolute=True)
            if parts and not parts[0].startswith("._"):  # macOS keeps a directory's attributes beside it
                tops.add(parts[0])
                if len(tops) > 1 or (len(parts) == 1 and member.kind != "directory"):
                    return False
        return True
    finally:
        archive.seek(position)


def _add(tree: Tree, parts: Parts, member: Member, mode: int | None, deadline: Deadline) -> None:
    # No setuid, and no writing for others: what the builder's umask allowed is no rule for a server.
    permissions = member.mode & 0o755
    if member.kind == "directory":
        tree.add_directory(parts, permissions)
    elif member.kind == "link":
        if not 0 < len(member.link) <= LONGEST_LINK or "\0" in member.link:
            raise Unreadable(f'the link "{member.name}" has no valid target')
        tree.add_link(parts, member.link)
    elif member.kind == "file":
        if mode is not None:
            permissions = mode | ((mode & 0o444) >> 2 if permissions & 0o111 else 0)
        with tree.add_file(parts, permissions | 0o400) as fd:
            _fill(fd, member, deadline)
    else:
        raise unsafe(f'"{member.name}" is a device or a pipe')
    tree.set_time(parts, member.modified)


def _fill(fd: int, member: Member, deadline: Deadline) -> None:
    for block in member.blocks():
        deadline.check()
        if member.sparse and block.count(0) == len(block):
            os.ftruncate(fd, os.lseek(fd, len(block), os.SEEK_CUR))
            continue
        while block:
            block = block[os.write(fd, block) :]


def _owner_here(member: Member) -> tuple[int, int] | None:
    """As tar has it: for root alone, and by name where this host knows the name."""
    if not member.owner or os.geteuid() != 0:
        return None
    user, uid, group, gid = member.owner
    with contextlib.suppress(KeyError, ValueError):
        uid = pwd.getpwnam(user).pw_uid
    with contextlib.suppress(KeyError, ValueError):
        gid = grp.getgrnam(group).gr_gid
    if not all(-1 <= number < 1 << 32 for number in (uid, gid)):
        raise Unreadable(f'"{member.name}" has the impossible owner {uid}:{gid}')
    return uid, gid
