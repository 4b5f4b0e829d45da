"""Masks a stream, however it is cut up, by holding back what may be the start of a secret."""

from __future__ import annotations

import bisect
import re
from collections.abc import Iterator, Sequence
from typing import Protocol

from agent.redaction import names
from agent.redaction.names import MASK

LONGEST_LINE = 16 << 10  # A line up to this long may be held back until its end.
LONGEST_HELD = 128 << 10  # The largest secret that AWS stores fits in this, in base64.
CONTEXT_BYTES = 1024  # This much written text is kept, as it may have the name that makes a value a secret.

# This is what a tool puts in the middle of a value: a colour code, or the break after a full line of base64.
_INSERTED = re.compile(
    rb"\x1b(?:\[[0-9;]*(?:[mK]|\Z)|\Z)|\n(?<=[A-Za-z0-9+/]{56}\n) *|\r(?<=[A-Za-z0-9+/]{56}\r)(?:\n *|\Z)"
)
# From any of these on, only the whole line shows what is secret.
_NEEDS_WHOLE_LINE = re.compile(rb"[?=+]|://|uthorization")


class Known(Protocol):
    @property
    def known(self) -> Sequence[bytes]: ...

    def hide_printed(self, values: Sequence[bytes]) -> None: ...


class MaskedStream:
    def __init__(self, secrets: Known) -> None:
        self._secrets = secrets
        self._kept = b"\n"  # This is some context, and then the text that is held back.
        self._written = 1  # This much of it is written already, or stands behind a mask that is.

    def feed(self, data: bytes, *, last: bool = False) -> bytes:
        """Return the masked text that can be written now. With `last`, nothing is held back."""
        text = self._kept + data
        printed = list(names.in_output(text))
        cut = len(text) if last else _end_of_whole_lines(text, printed)
        self._secrets.hide_printed([found.value for found in printed if found.end <= cut])

        known = self._secrets.known
        spans = list(names.credentials_in(text))
        spans += [(found.start, found.end) for found in printed]
        spans += _spans(text, known)
        if not last:
            cut = min(cut, _first_undecided(text, known))

        if known and _INSERTED.search(text):
            joined = _Joined(text)
            for start, end in _spans(joined.text, known):
                spans.append((joined.place(start), joined.place(end - 1) + 1))
            undecided = _first_undecided(joined.text, known)
            if not last and undecided < len(joined.text):
                held_from = max(joined.place(undecided), len(text) - LONGEST_HELD)
                cut = min(cut, held_from)

        return self._release(text, spans, cut)

    def _release(self, text: bytes, spans: list[tuple[int, int]], cut: int) -> bytes:
        """Return the unwritten text before the cut with its spans masked, and keep the rest."""
        shown = []
        position = self._written
        for start, end in sorted(spans):
            if start >= cut:
                break
            if start >= position:
                shown += [text[position:start], MASK]
            position = max(position, end)
        shown.append(text[position:cut])

        dropped = max(0, cut - CONTEXT_BYTES)
        self._kept = text[dropped:]
        self._written = max(position, cut) - dropped
        return b"".join(shown)


class _Joined:
    """A text without what was inserted into it."""

    def __init__(self, original: bytes) -> None:
        self.text = _INSERTED.sub(b"", original)
        self._original = original
        self._gaps: list[int] = []  # At these places in the joined text, something was taken out.
        self._removed = [0]  # This much had been taken out before the first gap, and after each.

    def place(self, index: int) -> int:
        """Return where that byte of the joined text is in the original."""
        if not self._gaps:
            for match in _INSERTED.finditer(self._original):
                self._gaps.append(match.start() - self._removed[-1])
                self._removed.append(self._removed[-1] + len(match[0]))
        return index + self._removed[bisect.bisect_right(self._gaps, index)]


def _spans(text: bytes, known: Sequence[bytes]) -> Iterator[tuple[int, int]]:
    for secret in known:
        start = text.find(secret)
        while start >= 0:
            yield start, start + len(secret)
            start = text.find(secret, start + 1)


def _end_of_whole_lines(text: bytes, printed: Sequence[names.Found]) -> int:
    """Return where the text begins that more of its line, or of its quoted value, could turn into a secret."""
    earliest = max(0, len(text) - LONGEST_LINE)
    last_line = max(earliest, text.rfind(b"\n") + 1, text.rfind(b"\r") + 1)
    opening = _NEEDS_WHOLE_LINE.search(text, last_line)
    cut = opening.start() if opening else len(text)
    # A quoted value may have line breaks, and what seems to be its closing quote may be the start of '\''.
    if printed and printed[-1].end >= last_line and printed[-1].start >= earliest:
        cut = min(cut, printed[-1].start)
    return cut


def _first_undecided(text: bytes, known: Sequence[bytes]) -> int:
    """Return where the end of the text could be the start of a secret, or else the text's length."""
    cut = len(text)
    view = memoryview(text)
    for secret in known:
        start = text.find(secret[:1], max(0, len(text) - len(secret) + 1), cut)
        while start >= 0 and not secret.startswith(view[start:]):
            start = text.find(secret[:1], start + 1, cut)
        if start >= 0:
            cut = start
    return cut
