"""The mount point itself: its owner, mode and SELinux label, and the bare directory that the mount covers.

A line in /etc/fstab has `nofail`, so a boot goes on without a volume that is absent. The bare directory is sealed, with
the immutable flag, or services would write their data to the root disk, and the volume would later hide it.
"""

from __future__ import annotations

import json
import os
import stat
from pathlib import Path
from typing import NamedTuple

from agent.deadline import Deadline
from agent.errors import AgentError
from agent.host import files, process, selinux
from agent.host.durable import write_file
from agent.host.layout import Layout
from agent.provision import fstab
from agent.provision.tools import Tools, complaint

_CHATTR_SECONDS = 30
_UNLABELLED = ("unlabeled_t", "file_t")
_NEW_DIRECTORY_ATTRIBUTES = (0, 0, 0o755)

# A plain bind leaves out the mounts below its source, and so shows the directory that one of them covers.
# It goes on /tmp, which every host has, and on which SELinux allows a mount.
_CHATTR_BARE = """
holder=$1 bare=/tmp/$2 flag=$3
mount --no-mtab --bind "$holder" /tmp
if [ -d "$bare" ] && [ ! -L "$bare" ]; then chattr "$flag" "$bare"; fi
"""


class _Bare(NamedTuple):
    point: str
    holder: str  # This is the mount point of the filesystem that the bare directory is on.


class Covered(NamedTuple):
    """A directory as it was before a mount hid it."""

    owner: tuple[int, int]
    mode: int
    has_files: bool


def about_to_cover(point: str) -> Covered | None:
    """Describe the directory, or return None if there is none, or if it has its mount already."""
    if fstab.mounted_at(point) or not os.path.isdir(point):
        return None
    status = os.stat(point)
    has_files = any(names for _, _, names in os.walk(point))
    return Covered((status.st_uid, status.st_gid), stat.S_IMODE(status.st_mode), has_files)


def is_untouched(path: str) -> bool:
    """Tell whether the directory is empty and root's, as mkdir or mkfs leaves it."""
    status = os.stat(path)
    attributes = (status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode))
    if attributes != _NEW_DIRECTORY_ATTRIBUTES:
        return False
    is_empty = set(os.listdir(path)) <= {"lost+found"}
    return is_empty and not _is_read_only(path)


def inherit(point: str, covered: Covered) -> None:
    """Give a new filesystem the owner and the mode of the directory that it covers.

    Otherwise it would shut everyone out of /tmp, and a database out of its own directory.
    """
    if not is_untouched(point):
        return
    fd = os.open(point, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        files.set_attributes(fd, covered.owner, covered.mode)
    finally:
        os.close(fd)


def _is_read_only(path: str) -> bool:
    return bool(os.statvfs(path).f_flag & os.ST_RDONLY)


def label(tools: Tools, point: str, *, is_new: bool) -> bool:
    """Give the top of a mount the label that the policy has for its path. Tell whether that was done.

    A new filesystem has none, and all that is made in it would inherit that. A directory that `is_new` has its
    parent's, which says nothing of where it is bound.
    """
    path = Path(point)
    is_unlabelled = selinux.type_of(path) in _UNLABELLED
    if not selinux.is_enabled() or not (is_unlabelled or is_new):
        return False
    if _is_read_only(point):
        return False

    tools.change("restorecon", point, hint="SELinux is on, so the mount needs a label: install policycoreutils")
    if selinux.type_of(path) in _UNLABELLED:  # The policy has none for some paths, such as /mnt/disks/data.
        selinux.set_label(path, selinux.label_of(path.parent))
    return True


def seal(tools: Tools, point: str) -> None:
    """Make the bare directory immutable. The mount works without that, so a host that cannot gets a warning."""
    layout = tools.layout
    if fstab.is_within(point, str(layout.state)) or fstab.is_within(point, str(layout.logs)):
        return  # The agent goes on writing to its own directories while they are covered.

    holder = fstab.holding(os.path.dirname(point))
    if holder.type in ("tmpfs", *fstab.NETWORK_TYPES):
        return  # The bare directory is not on a disk of this host.

    bare = _Bare(point, holder.point)
    sealed = _read_sealed(layout)
    if bare not in sealed:
        _write_sealed(layout, [*sealed, bare])
    try:
        _chattr(bare, "+i", tools.deadline)
    except AgentError as error:
        tools.deadline.check()
        _write_sealed(layout, sealed)
        tools.warn(f"at a boot without its mount, {point} would take data: {error.message}")


def unseal(layout: Layout, point: str | None = None) -> None:
    """Undo `seal`, for one mount point or for all."""
    sealed = _read_sealed(layout)
    for bare in list(sealed):
        if point is not None and bare.point != point:
            continue
        if os.path.isdir(bare.holder):
            _chattr(bare, "-i", Deadline(_CHATTR_SECONDS))
        sealed.remove(bare)
        _write_sealed(layout, sealed)


def _chattr(bare: _Bare, flag: str, deadline: Deadline) -> None:
    """The bind is made in a mount namespace of its own, so no other process sees it."""
    relative = os.path.relpath(bare.point, bare.holder)
    arguments = [bare.holder, relative, flag]
    finished = process.read(["unshare", "--mount", "sh", "-ec", _CHATTR_BARE, "sh", *arguments], deadline)
    if finished.status != 0:
        hint = f"unmount {bare.point}, and run: chattr {flag} {bare.point}"
        raise AgentError("os_error", complaint("chattr", finished.status, finished.stderr), hint)


def _read_sealed(layout: Layout) -> list[_Bare]:
    path = layout.sealed_mount_points
    if not path.exists():
        return []
    try:
        return [_Bare(*pair) for pair in json.loads(path.read_text())]
    except (ValueError, TypeError):
        raise AgentError("os_error", f"{path} is damaged", "remove it") from None


def _write_sealed(layout: Layout, sealed: list[_Bare]) -> None:
    if sealed:
        write_file(layout.sealed_mount_points, json.dumps(sealed).encode() + b"\n")
    else:
        files.remove(layout.sealed_mount_points)
