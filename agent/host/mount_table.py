"""Reads the kernel's table of mounts, and /etc/fstab, which has the same form."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import NamedTuple


class Entry(NamedTuple):
    source: str
    point: str
    type: str = "auto"
    options: str = "defaults"

    @property
    def subject(self) -> str:
        """What /etc/fstab may have only one line for."""
        if self.type == "swap":
            return self.source
        return os.path.normpath(self.point)


def mounted() -> list[Entry]:
    return parse(read_table(Path("/proc/self/mounts")))


def read_table(path: Path) -> str:
    if not path.exists():
        return ""
    return os.fsdecode(path.read_bytes())


def parse(text: str) -> list[Entry]:
    entries = []
    for line in text.split("\n"):
        fields = re.findall(r"[^ \t\r]+", line)
        if len(fields) < 2 or fields[0].startswith("#"):
            continue
        values = [unescaped(field) for field in fields[: len(Entry._fields)]]
        entries.append(Entry(*values))
    return entries


def unescaped(field: str) -> str:
    """Undo the octal escapes by which a field holds a space or a backslash."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
