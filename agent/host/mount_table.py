"""The kernel's table of mounts. /etc/fstab has the same form."""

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
        return self.source if self.type == "swap" else os.path.normpath(self.point)


def mounted() -> list[Entry]:
    return parse(read_table(Path("/proc/self/mounts")))


def read_table(path: Path) -> str:
    return os.fsdecode(path.read_bytes()) if path.exists() else ""


def parse(text: str) -> list[Entry]:
    rows = (re.findall(r"[^ \t\r]+", line) for line in text.split("\n"))
    return [Entry(*map(unescaped, row[:4])) for row in rows if len(row) > 1 and not row[0].startswith("#")]


def unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), field)
