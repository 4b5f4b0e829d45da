"""Masks secrets in text that leaves the agent."""

from __future__ import annotations

import base64
import contextlib
import json
import re
from urllib.parse import quote, unquote, urlsplit

MASK = b"***"
# A piece or a by-product of a secret that is shorter than this says nothing, and would garble every log.
SHORTEST_PIECE = 4
LONGEST_QUERY = 16384
_SIGNED_QUERY = re.compile(rb"""\?([^\s"'<>?]*?(?:signature|sig|token|credential)=[^\s"'<>]*)""", re.I)
_UNFINISHED_QUERY = re.compile(rb"""\?[^\s"'<>]*""")


def _encode(text: str) -> bytes:
    return text.encode("utf-8", "backslashreplace")


class Secrets:
    def __init__(self) -> None:
        # Replaced, never changed, so that other threads can read it without a lock.
        self.known: tuple[bytes, ...] = ()
        self.is_complete: bool | None = None  # whether all that the instance's runs have used are known, once asked
        self._all: dict[bytes, None] = {}

    def add(self, secret: str, *, with_lines: bool = True) -> None:
        """Mask this value, each of its lines, and the forms in which tools usually echo it."""
        secret = secret.strip()
        if not secret:
            return
        forms = [
            *(line.strip() for line in secret.splitlines() if with_lines),
            secret.replace("'", "'\\''"),  # set -x
            _ansi_c_quoted(secret),  # set -x, where the locale cannot print it
            repr(secret)[1:-1],
            json.dumps(secret)[1:-1],
            quote(_encode(secret), safe=""),
            base64.b64encode(_encode(secret)).decode().rstrip("="),
        ]
        pieces = [form for form in forms if len(form) >= SHORTEST_PIECE]
        self._all.update(dict.fromkeys(map(_encode, [secret, *pieces])))
        self.known = tuple(self._all)

    def add_pieces(self, value: object) -> None:
        """Mask the texts in something that was made from a secret."""
        if isinstance(value, dict):
            value = list(value.values())
        if isinstance(value, list):
            for item in value:
                self.add_pieces(item)
        elif isinstance(value, str) and len(value.strip()) >= SHORTEST_PIECE:
            self.add(value)

    def add_value(self, value: object) -> None:
        """A capture, which need not be text."""
        if isinstance(value, str):
            self.add(value)
        else:
            self.add_pieces(value)

    def add_document(self, text: str) -> None:
        """A secret that may be JSON, whose fields a script could print one by one."""
        self.add(text)
        with contextlib.suppress(ValueError, RecursionError):
            self.add_pieces(json.loads(text))

    def add_documents(self, value: object) -> None:
        """The same for each text in a reply from AWS."""
        for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
            self.add_documents(item)
        if isinstance(value, str) and len(value.strip()) >= SHORTEST_PIECE:
            self.add_document(value)

    def add_url(self, url: str) -> None:
        with contextlib.suppress(ValueError):
            parts = urlsplit(url)
            self.add_pieces([parts.password, unquote(parts.password or "")])
            if _SIGNED_QUERY.search(_encode(url)):
                self.add(parts.query)

    def mask(self, text: str) -> str:
        return MaskedStream(self).feed(_encode(text), last=True).decode("utf-8", "replace")


class MaskedStream:
    """Masks a stream, however it is cut up, by holding back what may be the start of a secret."""

    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets
        self._held = b""
        self._covered = 0  # how much of the held text a mask that was already written stands for

    def feed(self, data: bytes, *, last: bool = False) -> bytes:
        text, known = self._held + data, self._secrets.known
        cut = len(text) if last else _first_undecided(text, known)
        shown, position = [], self._covered
        for start, end in sorted(_spans(text, known)):
            if start >= cut:
                break
            if start >= position:
                shown += [text[position:start], MASK]
            position = max(position, end)
        shown.append(text[position:cut])
        self._held, self._covered = text[cut:], max(0, position - cut)
        return b"".join(shown)


def _spans(text: bytes, known: tuple[bytes, ...]) -> list[tuple[int, int]]:
    spans = [match.span(1) for match in _SIGNED_QUERY.finditer(text)] if b"?" in text else []
    for secret in known:
        start = text.find(secret)
        while start >= 0:
            spans.append((start, start + len(secret)))
            start = text.find(secret, start + 1)
    return spans


def _first_undecided(text: bytes, known: tuple[bytes, ...]) -> int:
    cut, view = len(text), memoryview(text)
    mark = text.rfind(b"?", max(0, cut - LONGEST_QUERY))
    if mark >= 0 and _UNFINISHED_QUERY.fullmatch(text, mark):
        cut = mark
    for secret in known:
        start = text.find(secret[:1], max(0, len(text) - len(secret) + 1), cut)
        while start >= 0 and not secret.startswith(view[start:]):
            start = text.find(secret[:1], start + 1, cut)
        if start >= 0:
            cut = start
    return cut


def _ansi_c_quoted(text: str) -> str:
    named = {9: "\\t", 10: "\\n", 13: "\\r", 39: "\\'", 92: "\\\\"}
    return "".join(named.get(b) or (chr(b) if 32 <= b < 127 else f"\\{b:03o}") for b in _encode(text))


def public_url(url: str) -> str:
    """A source as it may be shown: without a password or a query. In an S3 key, ? is an ordinary letter."""
    if not url.startswith(("https://", "http://")):
        return url
    return re.sub(r"(?<=://)[^/]*@", "", re.split("[?#]", url)[0], count=1)


# One for the process: a secret that any part has seen is masked by every part.
SECRETS = Secrets()
