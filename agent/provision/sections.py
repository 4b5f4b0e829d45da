"""Finds the sections of a text file, so that an edit can stay inside one."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

# With spaces inside the brackets, a name must be one word, or a shell's `[ -f x ]` would be a header.
_BRACKETS = re.compile(r"\s*(?P<open>\[\[?)(?P<name>[^\s\[\]][^\[\]]*|\s+[\w.-]+\s*)\]\]?\s*([#;].*)?")
_MATCH = re.compile(
    r"(?i)\s*match[\s=]+!?(all|address|canonical|command|exec|final|group|host|invalid-user|localaddress|localnetwork"
    r"|localport|localuser|originalhost|rdomain|sessiontype|tagged|user|version)(\s|=|$)"
)
# In other files, `Host` counts only as it is usually written, since the lines of pg_hba.conf start with `host`.
_HOST = re.compile(r"Host\s+[^\s=]")
_HOST_IN_SSH_CONFIG = re.compile(r"(?i)\s*host[\s=]+\S")
_SSH_CONFIG = re.compile(r"(/\.ssh/config[^/]*|/ssh_config(\.d)?)(/[^/]+)?$")
# Each section with one of these names stands alone. Any other name that comes again goes on with the same section.
_NETWORK_SECTIONS = {"Peer", "WireGuardPeer", "Address", "Route", "RoutingPolicyRule"}  # WireGuard and networkd
_FLUENT_BIT_SECTIONS = {"INPUT", "FILTER", "OUTPUT", "PARSER"}
_REPEATABLE = _NETWORK_SECTIONS | _FLUENT_BIT_SECTIONS
_OPENS_BLOCK = re.compile(r"[^#]*\{\s*(#.*)?|\s*<[A-Za-z][^<>]*(?<!/)>\s*")
_JSON_OR_TOML_LIST = re.compile(r'"[^"]*"(\s*,.*)?|[\d\s.]+,.*')
_YAML_KEY = re.compile(r"[\w.-]+:\s*(#.*)?")
_CLOSES_BLOCK = re.compile(r"\s*(\}|</)")


class Section(NamedTuple):
    name: str
    start: int = 0  # Where others may have the same name, this is the number of its header's line.


TOP = Section("")


class Outline(NamedTuple):
    style: str  # It is "ini", "ssh", "nested" or "flat".
    sections: Sequence[Section]  # Each line has its section here.
    headers: Sequence[int]  # These are the numbers of the lines that start a section.


def outline(lines: Sequence[str], path: PurePath) -> Outline:
    if path.suffix in (".yaml", ".yml"):
        return _by_indent(lines)
    if headers := _ini_headers(lines):
        return _by_headers("ini", headers, len(lines))
    if headers := _ssh_headers(lines, path):
        return _by_headers("ssh", headers, len(lines))

    blocks = _by_blocks(lines)
    if blocks.style != "flat" or is_sshd_config(lines, path):
        return blocks

    indented = _by_indent(lines)
    parents = set(indented.sections) - {TOP}
    has_yaml_key = any(_YAML_KEY.fullmatch(parent.name) for parent in parents)
    # A single indented line, under one that opens nothing, is only untidy.
    is_structured = has_yaml_key or len(parents) > 1 or path.suffix == ".cfg"
    return indented if is_structured else blocks


def is_sshd_config(lines: Sequence[str], path: PurePath) -> bool:
    if path.name.startswith("sshd_config") or path.parent.name == "sshd_config.d":
        return True
    return any(ssh_keyword(line) == "include" and "sshd_config.d" in line for line in lines)


def ssh_keyword(line: str) -> str:
    """Return the line's keyword in lower case, or "" for a comment or a blank line."""
    keyword = re.match(r"\s*([A-Za-z0-9]+)", line)
    return keyword[1].lower() if keyword else ""


def is_ssh_header(line: str, path: PurePath) -> bool:
    host = _HOST_IN_SSH_CONFIG if _SSH_CONFIG.search(str(path)) else _HOST
    return bool(_MATCH.match(line) or host.match(line))


def ssh_name(header: str) -> str:
    """Name a Host or Match block. Keywords may be in any case, and `Match all` leads back to the top."""
    without_comment = re.sub(r"\s#.*", "", header)
    tokens = without_comment.replace("=", " ").split()
    keyword_count = 2 if tokens[0].lower() == "match" else 1
    keywords = [token.capitalize() for token in tokens[:keyword_count]]
    name = " ".join(keywords + tokens[keyword_count:])
    return "" if name == "Match All" else name


def is_comment(line: str) -> bool:
    return line.lstrip().startswith(("#", ";"))


def _ini_headers(lines: Sequence[str]) -> dict[int, Section]:
    headers = {}
    for number, line in enumerate(lines):
        header = _BRACKETS.fullmatch(line)
        if not header or _JSON_OR_TOML_LIST.fullmatch(header["name"]):
            continue
        name = header["name"].strip()
        stands_alone = header["open"] == "[[" or name in _REPEATABLE
        headers[number] = Section(name, number + 1) if stands_alone else Section(name)
    return headers


def _ssh_headers(lines: Sequence[str], path: PurePath) -> dict[int, Section]:
    headers = {}
    for number, line in enumerate(lines):
        if is_ssh_header(line, path):
            headers[number] = Section(ssh_name(line))
    return headers


def _by_headers(style: str, headers: dict[int, Section], length: int) -> Outline:
    sections = []
    current = TOP
    for number in range(length):
        current = headers.get(number, current)
        sections.append(current)
    return Outline(style, sections, list(headers))


def _by_blocks(lines: Sequence[str]) -> Outline:
    """Follow braces as in nginx, and tags as in Apache. A block's own first and last lines belong to it."""
    sections = []
    open_blocks = [TOP]
    for number, line in enumerate(lines):
        closed = None
        if _CLOSES_BLOCK.match(line) and len(open_blocks) > 1:
            closed = open_blocks.pop()
        if _OPENS_BLOCK.fullmatch(line):
            open_blocks.append(Section(line.strip(), number + 1))
        sections.append(closed or open_blocks[-1])
    return _without_headers(sections)


def _by_indent(lines: Sequence[str]) -> Outline:
    """As in YAML, a line belongs to the nearest one above it that is indented less."""
    sections = []
    open_sections = [(-1, TOP)]
    for number, line in enumerate(lines):
        indent = len(line) - len(line.lstrip())
        # A list may be indented no more than its key.
        if line.lstrip().startswith("- "):
            indent += 1

        enclosing = [(depth, section) for depth, section in open_sections if depth < indent]
        _, parent = enclosing[-1]
        sections.append(parent)
        if line.strip() and not is_comment(line):
            open_sections = [*enclosing, (indent, Section(line.strip(), number + 1))]
    return _without_headers(sections)


def _without_headers(sections: list[Section]) -> Outline:
    is_nested = any(section != TOP for section in sections)
    return Outline("nested" if is_nested else "flat", sections, [])
