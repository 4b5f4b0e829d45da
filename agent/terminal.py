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


def shorten(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."


def wants_colour(fd: int) -> bool:
    return os.isatty(fd) and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def paint(text: str, colour: str, enabled: bool) -> str:
    return f"\x1b[{_COLOURS[colour]}m{text}\x1b[0m" if enabled and colour else text
