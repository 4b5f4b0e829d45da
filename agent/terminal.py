"""Text that is safe to show."""

from __future__ import annotations

import os
import re

_COLOURS = {"red": 31, "green": 32, "yellow": 33, "dim": 2, "bold": 1}


def printable(text: str) -> str:
    """Drop colour codes and spell out other control characters, so that no text can drive a terminal."""
    if text.replace("\n", "").isprintable():
        return text
    plain = re.sub(r"\x1b\[[0-9;]*[mK]", "", text)
    controls = "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(controls, lambda match: ascii(match[0])[1:-1], plain)


def printable_output(text: str) -> str:
    """The same for what a program printed. Each redraw of a progress bar becomes a line."""
    return printable(text.replace("\r\n", "\n").replace("\r", "\n"))


def shorten(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."


class Labels:
    """Short names that stay distinct. The middle goes, as names mostly differ at their ends."""

    def __init__(self, width: int) -> None:
        self._width, self._names = width, dict[str, str]()

    def of(self, name: str) -> str:
        width, head = self._width, (self._width - 3) // 2
        label = name if len(name) <= width else f"{name[:head]}...{name[len(name) - (width - 3 - head) :]}"
        if (other := self._names.get(label, name)) != name:
            differs_at = next((n for n, (ours, theirs) in enumerate(zip(name, other)) if ours != theirs), len(other))
            start = max(0, differs_at - head // 2)
            label = shorten("..." + name[start:], width)
        number, stem = 1, label
        while self._names.setdefault(label, name) != name:
            number += 1
            label = f"{stem[: width - len(str(number)) - 1]}#{number}"
        return label


def wants_colour(fd: int) -> bool:
    return os.isatty(fd) and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def paint(text: str, colour: str, enabled: bool) -> str:
    return f"\x1b[{_COLOURS[colour]}m{text}\x1b[0m" if enabled and colour else text
