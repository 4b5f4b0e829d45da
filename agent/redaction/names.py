"""Finds values that nobody declared as secrets, by the name or the syntax that stands before them.

Every pattern here reads users' text, so each takes time in proportion to its length.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import NamedTuple

from agent.redaction.forms import encode

MASK = b"***"

SIGNED_QUERY = re.compile(rb"""\?([^\s"'<>?]*?(?:signature|sig|token|credential)=[^\s"'<>]*)""", re.I)
URL_PASSWORD = re.compile(rb"""://[^\s/:@"<>]*:([^\s/"<>]+)@""")
_AUTHORIZATION = re.compile(rb"""uthorization["']?: ?["']?(?:Basic|Bearer|[Tt]oken) +([^\s"']+)""")

_LONGEST_NAME = 80
_SECRET_NAME = re.compile(
    r"(password|passwd|passphrase|secret|token|credentials?|storepass|keypass|requirepass|sshpass|authorization"
    r"|(^|_)(pass|pw|creds)|_pwd"
    r"|(api|access|secret|private|licen[cs]e|auth|master|encryption|signing|activation)_?key(_base)?)$"
)
_SWITCH_NAME = re.compile(r"(no|disabled?|enable|ask|skip|use|with|without|print|show|generate|reset)_")
_NOT_A_SECRET = re.compile(
    rb"(?i:true|false|yes|no|on|off|none|null|required|optional)|[01]|arn:.*|(file://)?/[a-z]+/.*"
)

# The end of a name that may be a secret's, and what joins it to its value.
_CANDIDATE = re.compile(
    rb"(?:password|passwd|phrase|secret|token|credentials?|creds|pass|pwd?|key|base|authorization)"
    rb"""(?P<joint>=|[ \t]+|": ?(?=")|: )""",
    re.I,
)
_NAME_BACKWARDS = re.compile(rb"[\w-]*")
_SINGLE_QUOTED = re.compile(rb"([^']*(?:'\\''[^']*)*)")
_DOUBLE_QUOTED = re.compile(rb'([^"\\\n]*(?:\\.[^"\\\n]*)*)')
_ANSI_C_QUOTED = re.compile(rb"([^'\\\n]*(?:\\.[^'\\\n]*)*)")
_SCRIPT_WORD = re.compile(rb"""([^\s"';&|<>()]*)""")
_TRACED_WORD = re.compile(rb"(\S*)")
_REST_OF_LINE = re.compile(rb"([^\r\n]*)")
# A whole line of a file of settings, such as `password: VALUE` or `db.password = "VALUE"`. A call is no value.
_SETTING = re.compile(
    rb"""^[ \t]*(?:- )?(?P<name>[\w.-]+)(?::|[ \t]+=)[ \t]+"""
    rb"""(?:"(?P<double>[^"\n]*)"|'(?P<single>[^'\n]*)'|(?P<plain>[^\s"'$`(\[{|>][^\s(\[]*))"""
    rb"[,;]?(?:[ \t]+#.*|[ \t\r]*)$",
    re.M,
)
_SCHEME = re.compile(rb"(?:Basic|Bearer|[Tt]oken) +")

# A line of `set -x` or of `env`. `logger -s` puts its tag before a line.
_SHELL_LINE = re.compile(rb"\n(?:\+|declare -x |\w+=)|: \+")
_ASSIGNMENT = re.compile(rb"(?:\n|: )(?:\++ )?(?:export |local |readonly )?(\w+)=")
_READS_A_SECRET = re.compile(rb"get-secret-value|--with-decryption|get-login-password|get-authorization-token")


class Found(NamedTuple):
    """A value that may be a secret, and where it stands in a text."""

    start: int
    end: int
    value: bytes  # This is without its quoting.


def is_secret_name(name: str) -> bool:
    """Judge the name of a variable, a flag, a header or a key. Only its end counts: PASSWORD_FILE is no secret."""
    separated = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name[-_LONGEST_NAME:])
    snake_case = separated.lower().strip("_")
    if _SWITCH_NAME.match(snake_case):
        return False
    return _SECRET_NAME.search(snake_case) is not None


def may_name_a_secret(var: str) -> bool:
    """A var such as db_secret mostly holds the name of a secret, which errors must show."""
    return var.lower().endswith(("secret", "credentials", "creds"))


def may_be_secret(value: bytes) -> bool:
    """A switch, a path or an ARN is not one, whatever its name. Nor is an expression, or what is masked already."""
    if not value.strip() or MASK in value or b"{{" in value:
        return False
    return not _NOT_A_SECRET.fullmatch(value)


def credentials_in(text: bytes) -> Iterator[tuple[int, int]]:
    """Yield the spans that are secret in any text: in a URL, and in an Authorization header."""
    for pattern in (SIGNED_QUERY, URL_PASSWORD, _AUTHORIZATION):
        for match in pattern.finditer(text):
            yield match.span(1)


def in_script(text: bytes) -> Iterator[Found]:
    """Yield the secrets that are written out in a script or a file of settings."""
    yield from _named_values(text, 0, len(text), is_expanded=False)
    yield from _settings(text)
    for match in URL_PASSWORD.finditer(text):
        if may_be_secret(match[1]) and not match[1].startswith(b"$"):
            yield Found(*match.span(1), match[1])


def mask_script(text: str) -> str:
    """Mask the secrets that a script writes out.

    The result does not depend on which secrets this process knows, so it may be used to make a step's name.
    """
    data = encode(text)
    spans = [(found.start, found.end) for found in in_script(data)]
    spans += [match.span(1) for match in SIGNED_QUERY.finditer(data)]

    shown = []
    position = 0
    for start, end in sorted(spans):
        if start >= position:
            shown += [data[position:start], MASK]
        position = max(position, end)
    return b"".join([*shown, data[position:]]).decode("utf-8", "replace")


def in_output(text: bytes) -> Iterator[Found]:
    """Yield the secrets that a shell has printed. A line counts only if the text has the line break before it."""
    position = 0
    has_read_secret = False
    while line := _SHELL_LINE.search(text, position):
        end = _end_of_line(text, line.end())
        start = line.start()
        values = []

        assignment = _ASSIGNMENT.match(text, start)
        if assignment and (has_read_secret or is_secret_name(assignment[1].decode())):
            # dash quotes nothing, so the value is all that follows.
            assigned = _value_at(text, assignment.end(), _REST_OF_LINE)
            values.append(assigned)
            start = assigned.end
        values += _named_values(text, start, end, is_expanded=True)

        # A quoted value may go on beyond its line.
        position = end
        for found in values:
            position = max(position, found.end)
            if may_be_secret(found.value):
                yield found

        # The commands of a substitution are traced with a further +, just before the assignment of its result.
        is_substitution = text.startswith(b"++", line.end() - 1)
        if assignment or not is_substitution:
            has_read_secret = False
        elif _READS_A_SECRET.search(text, line.end(), end):
            has_read_secret = True


def _settings(text: bytes) -> Iterator[Found]:
    for match in _SETTING.finditer(text):
        assert match.lastgroup
        value = match[match.lastgroup]
        name = match["name"].decode().replace(".", "_")
        if is_secret_name(name) and may_be_secret(value):
            yield Found(*match.span(match.lastgroup), value)


def _end_of_line(text: bytes, start: int) -> int:
    end = text.find(b"\n", start)
    return len(text) if end < 0 else end


def _named_values(text: bytes, position: int, end: int, *, is_expanded: bool) -> Iterator[Found]:
    """Yield each value that follows a secret's name. Text that `is_expanded` is a shell's trace, not a script."""
    word = _TRACED_WORD if is_expanded else _SCRIPT_WORD
    while candidate := _CANDIDATE.search(text, position, end):
        position = candidate.end()
        found = _value_after(text, candidate, word)
        if not found:
            continue
        position = max(position, found.end)

        if not is_expanded and _is_computed(text, found):
            continue
        if may_be_secret(found.value) and not found.value[:1].isspace():
            yield found


def _is_computed(script: bytes, found: Found) -> bool:
    """A value that a script takes from a variable or a command is not written out."""
    is_single_quoted = script[found.start - 1 : found.start] == b"'"
    if is_single_quoted:
        return False
    return re.search(rb"(?<!\\)[$`]", script[found.start : found.end]) is not None


def _value_after(text: bytes, candidate: re.Match[bytes], word: re.Pattern[bytes]) -> Found | None:
    name_end = candidate.start("joint")
    name_start = _start_of_name(text, name_end)
    name = text[name_start:name_end].decode()
    if not is_secret_name(name):
        return None

    joint = candidate["joint"]
    start = candidate.end()
    before_name = text[max(0, name_start - 1) : name_start]

    if joint.isspace():
        is_flag = name.startswith("-")
        if not is_flag or text.startswith((b"-", b"\\\n"), start):
            return None
        return _value_at(text, start, word)

    if joint == b": ":
        is_in_quotes = before_name in (b"'", b'"')
        is_header_name = "-" in name or name.lower() == "authorization"
        if not is_in_quotes or not is_header_name:
            return None
        scheme = _SCHEME.match(text, start)
        if scheme:
            start = scheme.end()
        return _value_at(text, start, _SCRIPT_WORD)

    # In a trace, bash quotes the whole of --password=VALUE.
    if joint == b"=" and before_name == b"'" and word is _TRACED_WORD:
        return _quoted(text, start, _SINGLE_QUOTED)
    return _value_at(text, start, word)


def _start_of_name(text: bytes, name_end: int) -> int:
    before = text[max(0, name_end - _LONGEST_NAME) : name_end]
    name_backwards = _NAME_BACKWARDS.match(before[::-1])
    assert name_backwards
    return name_end - name_backwards.end()


def _value_at(text: bytes, start: int, unquoted: re.Pattern[bytes]) -> Found:
    for opening, pattern in ((b"'", _SINGLE_QUOTED), (b'"', _DOUBLE_QUOTED), (b"$'", _ANSI_C_QUOTED)):
        if text.startswith(opening, start):
            return _quoted(text, start + len(opening), pattern)
    match = unquoted.match(text, start)
    assert match
    return Found(*match.span(), match[0])


def _quoted(text: bytes, start: int, pattern: re.Pattern[bytes]) -> Found:
    match = pattern.match(text, start)
    assert match
    value = match[0]
    if pattern is _SINGLE_QUOTED:
        value = value.replace(b"'\\''", b"'")
    elif pattern is _DOUBLE_QUOTED:
        value = re.sub(rb'\\(["$`\\])', rb"\1", value)
    else:
        with contextlib.suppress(UnicodeError):
            value = value.decode("unicode_escape").encode("latin-1")
    return Found(*match.span(), value)
