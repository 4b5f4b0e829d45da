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
    """Asks the kernel's table, as a look at the path itself hangs on a dead NFS server."""
    return next((entry for entry in _uncovered() if entry.point == point and entry.type != "autofs"), None)


def holding(path: str) -> Entry:
    """The mount that a path is on."""
    above = (entry for entry in _uncovered() if is_within(path, entry.point))
    return max(above, key=lambda entry: len(entry.point), default=Entry("", "/"))


def _uncovered() -> list[Entry]:
    """Newest first. The table also lists a mount that a later one, on a directory above it, has hidden."""
    found: list[Entry] = []
    later: set[str] = set()
    for entry in reversed(mounted()):
        if later.isdisjoint(map(str, Path(entry.point).parents)):
            found.append(entry)
            if entry.point != "/":  # what an initramfs mounted is listed before the root
                later.add(entry.point)
    return found


def is_within(path: str, folder: str) -> bool:
    return Path(path).is_relative_to(folder)


def active_swaps() -> list[str]:
    return [unescaped(line.split()[0]) for line in read_table(Path("/proc/swaps")).splitlines()[1:]]


def listed(subject: str) -> Entry | None:
    return next((entry for entry in parse(read_table(FSTAB)) if entry.subject == subject), None)


def put(tools: Tools, entry: Entry, *other_names: str) -> bool:
    """Tells whether the file changed."""
    old = read_table(FSTAB)
    if (new := with_entry(old, entry, *other_names)) == old:
        return False
    files.write(FSTAB, os.fsencode(new), None, None)
    if systemd.is_running():  # it makes units of these lines, and would go on acting on the old ones
        units.reload_systemd(tools)
    return True


def with_entry(text: str, entry: Entry, *other_names: str) -> str:
    """The first line for its subject becomes this entry, and any others are dropped."""
    line = " ".join([*map(_escaped, entry), "0", "0"]) + "\n"
    kept, placed = [], False
    for old in re.findall(r"[^\n]*\n|[^\n]+", text):
        found = parse(old)
        if not found or found[0].subject not in (entry.subject, *other_names):
            kept.append(old if old.endswith("\n") else old + "\n")
        elif not placed:
            kept.append(old if found[0] == entry else line)
            placed = True
    return "".join(kept if placed else [*kept, line])


def _escaped(field: str) -> str:
    return re.sub(r"[\x00-\x20\\]", lambda found: f"\\{ord(found[0]):03o}", field)
