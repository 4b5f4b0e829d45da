"""What is mounted now, and what /etc/fstab mounts at boot."""

from __future__ import annotations

import os
import re
from pathlib import Path

from agent.host import files, systemd
from agent.host.mount_table import Entry, mounted, parse, read_table, unescaped
from agent.provision import units
from agent.provision.tools import Tools

FSTAB = Path("/etc/fstab")
NETWORK_TYPES = ("nfs", "nfs4", "efs", "cifs", "lustre")


def mounted_at(point: str) -> Entry | None:
    """This asks the kernel's table, as a stat of the path itself hangs on a dead NFS server."""
    for entry in _visible_mounts():
        if entry.point == point and entry.type != "autofs":
            return entry
    return None


def holding(path: str) -> Entry:
    """Return the mount that a path is on."""
    above = [entry for entry in _visible_mounts() if is_within(path, entry.point)]
    return max(above, key=lambda entry: len(entry.point), default=Entry("", "/"))


def _visible_mounts() -> list[Entry]:
    """List them newest first. The table also has mounts that a later one, on a directory above, has hidden."""
    visible: list[Entry] = []
    later_points: set[str] = set()
    for entry in reversed(mounted()):
        is_hidden = any(str(parent) in later_points for parent in Path(entry.point).parents)
        if is_hidden:
            continue
        visible.append(entry)
        # The root hides nothing: what an initramfs mounted is listed before it.
        if entry.point != "/":
            later_points.add(entry.point)
    return visible


def is_within(path: str, folder: str) -> bool:
    return Path(path).is_relative_to(folder)


def active_swaps() -> list[str]:
    rows = read_table(Path("/proc/swaps")).splitlines()[1:]
    return [unescaped(row.split()[0]) for row in rows]


def listed(subject: str) -> Entry | None:
    """Return the first line of /etc/fstab for this mount point or swap."""
    for entry in parse(read_table(FSTAB)):
        if entry.subject == subject:
            return entry
    return None


def put(tools: Tools, entry: Entry, *other_names: str) -> bool:
    """Write the entry to /etc/fstab, and tell whether the file changed."""
    old = read_table(FSTAB)
    new = with_entry(old, entry, *other_names)
    if new == old:
        return False

    files.write(FSTAB, os.fsencode(new), None, None)
    # systemd makes units of these lines, and would go on acting on the old ones.
    if systemd.is_running():
        units.reload_systemd(tools)
    return True


def with_entry(text: str, entry: Entry, *other_names: str) -> str:
    """The first line for the entry's subject becomes this entry, and any others for it are dropped."""
    fields = [_escaped(field) for field in entry]
    new_line = " ".join(fields) + " 0 0\n"
    subjects = (entry.subject, *other_names)

    lines = []
    is_placed = False
    for line in re.findall(r"[^\n]*\n|[^\n]+", text):
        parsed = parse(line)
        is_for_subject = bool(parsed) and parsed[0].subject in subjects
        if not is_for_subject:
            lines.append(line if line.endswith("\n") else line + "\n")
        elif not is_placed:
            lines.append(line if parsed[0] == entry else new_line)
            is_placed = True

    if not is_placed:
        lines.append(new_line)
    return "".join(lines)


def _escaped(field: str) -> str:
    return re.sub(r"[\x00-\x20\\]", lambda match: f"\\{ord(match[0]):03o}", field)
