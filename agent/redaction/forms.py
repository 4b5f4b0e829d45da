"""The spellings in which tools echo a value."""

from __future__ import annotations

import base64
import contextlib
import json
import re
from collections.abc import Iterator
from urllib.parse import quote, quote_plus

# A piece or a by-product of a secret that is shorter than this says nothing, and would garble every log.
SHORTEST_PIECE = 4
_SHORTEST_BASE64_PART = 6
_LARGEST_PORT_LIKE_NUMBER = 99_999
_ANSI_C_ESCAPES = str.maketrans({"\t": "\\t", "\n": "\\n", "\r": "\\r", "'": "\\'", "\\": "\\\\"})


def encode(text: str) -> bytes:
    return text.encode("utf-8", "backslashreplace")


def forms_of(secret: str, *, with_lines: bool = True) -> list[bytes]:
    """Return the value itself, each of its lines, and its quoted and encoded forms."""
    secret = secret.strip()
    if not secret:
        return []

    data = encode(secret)
    forms = [*_shell_forms(secret), *_base64_forms(data)]
    forms += [repr(secret)[1:-1], json.dumps(secret)[1:-1], json.dumps(secret, ensure_ascii=False)[1:-1]]
    forms += [quote(data, safe=""), quote(data), quote_plus(data)]
    if with_lines:
        forms += [line.strip() for line in secret.splitlines()]

    decoded = _decoded(data)
    forms += [line.strip() for line in decoded.splitlines()]
    # A token of ECR's stands for user:password.
    _user, _, password = decoded.partition(":")
    forms.append(password.strip())

    return [data, *(encode(form) for form in forms if len(form) >= SHORTEST_PIECE)]


def texts_in(value: object) -> Iterator[str]:
    """Yield each text in nested data that is long enough to mask, and each number that is longer than any port."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        for item in value:
            yield from texts_in(item)
    elif isinstance(value, str) and len(value.strip()) >= SHORTEST_PIECE:
        yield value
    elif isinstance(value, int) and value > _LARGEST_PORT_LIKE_NUMBER:
        yield str(value)


def _shell_forms(secret: str) -> Iterator[str]:
    """Yield the value as each of these quotes it."""
    yield secret.replace("'", "'\\''")  # set -x
    yield secret.replace("'", "'\"'\"'")  # the quote filter
    yield re.sub(r'["$`\\]', r"\\\g<0>", secret)  # export -p
    yield re.sub(r"""^[#~]|(?<=[:=])~|[ !"$&'()*,;<>?\[\\\]^`{|}]""", r"\\\g<0>", secret)  # printf %q

    # bash uses $'...' for what it cannot print: any byte beyond ASCII in the C locale, or only control characters.
    yield "".join(_ansi_c_quoted(byte) for byte in encode(secret))
    yield secret.translate(_ANSI_C_ESCAPES)


def _ansi_c_quoted(byte: int) -> str:
    if byte in _ANSI_C_ESCAPES:
        return _ANSI_C_ESCAPES[byte]
    character = chr(byte)
    if character.isascii() and character.isprintable():
        return character
    return f"\\{byte:03o}"


def _decoded(data: bytes) -> str:
    """Return what a secret that is stored in base64 stands for, if that is text."""
    with contextlib.suppress(ValueError):
        text = base64.b64decode(b"".join(data.split()), validate=True).decode()
        if "".join(text.split()).isprintable():
            return text
    return ""


def _base64_forms(data: bytes) -> Iterator[str]:
    """Encode the value alone, and as part of a longer text, in which it can begin at any of three offsets."""
    yield base64.b64encode(data).decode().rstrip("=")
    for offset in range(3):
        encoded = base64.b64encode(bytes(offset) + data).decode()
        # A character stands for six bits. Those at the two ends also depend on the text around the secret.
        first = (8 * offset + 5) // 6
        last = 8 * (offset + len(data)) // 6
        if last - first >= _SHORTEST_BASE64_PART:
            yield encoded[first:last]
