"""Finds the sections of a text file, so that an edit can stay inside one."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

# With spaces inside the brackets it must be one word, or a shell's `[ -f x ]` would be a header.
_BRACKETS = re.compile(r"\s*(?P<open>\[\[?)(?P<name>[^\s\[\]][^\[\]]*|\s+[\w.-]+\s*)\]\]?\s*([#;].*)?")
_MATCH = re.compile(
    r"(?i)\s*match[\s=]+!?(all|address|canonical|command|exec|final|group|host|invalid-user|localaddress|localnetwork"
    r"|localport|localuser|originalhost|rdomain|sessiontype|tagged|user|version)(\s|=|$)"
)
_HOST = re.compile(r"Host\s+[^\s=]")  # only as usually written, since the lines of pg_hba.conf start with `host`
_HOST_IN_SSH_CONFIG = re.compile(r"(?i)\s*host[\s=]+\S")
_SSH_CONFIG = re.compile(r"(/\.ssh/config[^/]*|/ssh_config(\.d)?)(/[^/]+)?$")
# Each of these is a thing of its own. Any other name that comes again goes on with the same section.
_REPEATABLE = {
    *("Peer", "WireGuardPeer", "Address", "Route", "RoutingPolicyRule"),  # WireGuard, systemd-networkd
    *("INPUT", "FILTER", "OUTPUT", "PARSER"),  # Fluent Bit
}
_OPENS_BLOCK = re.compile(r"[^#]*\{\s*(#.*)?|\s*<[A-Za-z][^<>]*(?<!/)>\s*")
_YAML_KEY = re.compile(r"[\w.-]+:\s*(#.*)?")
_CLOSES_BLOCK = re.compile(r"\s*(\}|</)")


class Section(NamedTuple):
    name: str
    start: int = 0  # the number of its header's line, where others may have the same name


TOP = Section("")


class Outline(NamedTuple):
    style: str  # ini, ssh, nested or flat
    sections: Sequence[Section]  # of each line
    headers: Sequence[int]  # the lines that start one


def outline(lines: Sequence[str], path: PurePath) -> Outline:
    if path.suffix in (".yaml", ".yml"):
        return _by_indent(lines)
    if headers := {n: section for n, line in enumerate(lines) if (section := _bracketed(line, n))}:
        return _by_headers("ini", headers, len(lines))
    if headers := {n: Section(ssh_name(line)) for n, line in enumerate(lines) if is_ssh_header(line, path)}:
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
    """In lower case. Empty for a comment or a blank line."""
    keyword = re.match(r"\s*([A-Za-z0-9]+)", line)
    return keyword[1].lower() if keyword else ""


def is_ssh_header(line: str, path: PurePath) -> bool:
    host = _HOST_IN_SSH_CONFIG if _SSH_CONFIG.search(str(path)) else _HOST
    return bool(_MATCH.match(line) or host.match(line))


def ssh_name(header: str) -> str:
    """Keywords may be in any case, and `Match all` leads back to the top."""
    words = re.sub(r"\s#.*", "", header).replace("=", " ").split()
    keywords = 2 if words[0].lower() == "match" else 1
    name = " ".join([*map(str.capitalize, words[:keywords]), *words[keywords:]])
    return "" if name == "Match All" else name


def is_comment(line: str) -> bool:
    return line.lstrip().startswith(("#", ";"))


def _bracketed(line: str, number: int) -> Section | None:
    header = _BRACKETS.fullmatch(line)
    if not header or re.fullmatch(r'"[^"]*"(\s*,.*)?|[\d\s.]+,.*', header["name"]):  # a list in JSON or TOML
        return None
    name = header["name"].strip()
    return Section(name, number + 1 if header["open"] == "[[" or name in _REPEATABLE else 0)


def _by_headers(style: str, headers: dict[int, Section], length: int) -> Outline:
    sections, current = [], TOP
    for number in range(length):
        current = headers.get(number, current)
        sections.append(current)
    return Outline(style, sections, list(headers))


def _by_blocks(lines: Sequence[str]) -> Outline:
    """Braces as in nginx, and tags as in Apache. A block's own first and last lines belong to it."""
    sections, around = [], [TOP]
    for number, line in enumerate(lines):
        closed = around.pop() if _CLOSES_BLOCK.match(line) and len(around) > 1 else None
        if _OPENS_BLOCK.fullmatch(line):
            around.append(Section(line.strip(), number + 1))
        sections.append(closed or around[-1])
    return _without_headers(sections)


def _by_indent(lines: Sequence[str]) -> Outline:
    """As in YAML, a line belongs to the nearest one above it that is indented less."""
    sections, around = [], [(-1, TOP)]
    for number, line in enumerate(lines):
        indent = len(line) - len(line.lstrip())
        if line.lstrip().startswith("- "):  # a list may be indented no more than its key
            indent += 1
        above = [(depth, section) for depth, section in around if depth < indent]
        sections.append(above[-1][1])
        if line.strip() and not is_comment(line):
            around = [*above, (indent, Section(line.strip(), number + 1))]
    return _without_headers(sections)


def _without_headers(sections: list[Section]) -> Outline:
    return Outline("nested" if any(section != TOP for section in sections) else "flat", sections, [])
