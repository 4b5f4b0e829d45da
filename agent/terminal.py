"""Makes text safe and short enough to show on a terminal."""

from __future__ import annotations

import os
import re

STDIN = 0
STDOUT = 1
STDERR = 2
ERASE_LINE = "\r\x1b[K"

_ELLIPSIS = "..."
_COLOURS = {"red": 31, "green": 32, "yellow": 33, "dim": 2, "bold": 1}
_COLOUR_CODE = r"\x1b\[[0-9;]*[mK]"
# These are the control characters but for tab and newline, those that reorder text, and lone surrogates.
_UNSAFE_CHARACTER = "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"


def printable(text: str) -> str:
    """Drop colour codes and spell out other control characters, so that no text can drive a terminal."""
    if text.replace("\n", "").isprintable():
        return text

    plain = re.sub(_COLOUR_CODE, "", text)
    return re.sub(_UNSAFE_CHARACTER, _escaped, plain)


def _escaped(match: re.Match[str]) -> str:
    return ascii(match[0]).strip("'")


def printable_output(text: str) -> str:
    """Make a program's output printable. Each redraw of a progress bar becomes a line."""
    return printable(text.replace("\r\n", "\n").replace("\r", "\n"))


def shorten(text: str, most: int) -> str:
    if len(text) <= most:
        return text
    return text[: most - len(_ELLIPSIS)] + _ELLIPSIS


class Labels:
    """Shortens names to one width, and keeps them distinct."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._head_width = (width - len(_ELLIPSIS)) // 2
        self._names_by_label: dict[str, str] = {}

    def of(self, name: str) -> str:
        label = self._without_middle(name)
        if self._is_taken(label, name):
            label = self._around_difference(name, self._names_by_label[label])

        stem = label
        number = 1
        while self._is_taken(label, name):
            number += 1
            suffix = f"#{number}"
            label = stem[: self._width - len(suffix)] + suffix

        self._names_by_label[label] = name
        return label

    def _is_taken(self, label: str, name: str) -> bool:
        return self._names_by_label.get(label, name) != name

    def _without_middle(self, name: str) -> str:
        """Cut out the middle of a long name, as names mostly differ at their ends."""
        if len(name) <= self._width:
            return name

        tail_width = self._width - len(_ELLIPSIS) - self._head_width
        head = name[: self._head_width]
        tail = name[len(name) - tail_width :]
        return head + _ELLIPSIS + tail

    def _around_difference(self, name: str, other: str) -> str:
        start = max(0, _first_difference(name, other) - self._head_width // 2)
        return shorten(_ELLIPSIS + name[start:], self._width)


def _first_difference(name: str, other: str) -> int:
    for index, (ours, theirs) in enumerate(zip(name, other)):
        if ours != theirs:
            return index
    return len(other)


def is_live_terminal(fd: int) -> bool:
    """Return whether the descriptor is a terminal that understands escape codes."""
    return os.isatty(fd) and os.environ.get("TERM") != "dumb"


def wants_colour(fd: int) -> bool:
    return is_live_terminal(fd) and not os.environ.get("NO_COLOR")


def paint(text: str, colour: str, enabled: bool) -> str:
    if not enabled or not colour:
        return text
    return f"\x1b[{_COLOURS[colour]}m{text}\x1b[0m"
