"""Learns where a bash script failed, by traps that come from BASH_ENV. The script's own text is not touched."""

from __future__ import annotations

import contextlib
import pwd
import re
import shlex
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from agent.host.identity import read_word
from agent.host.layout import Layout
from agent.host.scripts import SHELL, interpreter_of, private_file

# The braces keep it out of `set -x`, and its last word leaves $_ as it was.
# Only the script's own process writes, and a failure to write is no failure.
_NOTE = """{{ [[ $BASHPID != $$ ]] || builtin printf '{0}\\0%s\\0%s\\0%s\\0%.0s' \
"$LINENO" "${{BASH_SOURCE-}}" "$BASH_COMMAND" "$_" {1} {2} || :; }} 2>/dev/null"""


class Place(NamedTuple):
    line: int  # 0 if it is not known
    command: str


class _Note(NamedTuple):
    line: str
    file: str
    command: str


class Tracer:
    def __init__(self, script: str = "", notes: str = "", prelude: str = "") -> None:
        self._lines, self._notes = script.split("\n"), notes
        self.variables = {"BASH_ENV": prelude} if prelude else {}

    def place(self, script_path: str) -> Place | None:
        fields = read_word(self._notes).split("\0") if self._notes else []
        noted = {fields[start]: _Note(*fields[start + 1 : start + 4]) for start in range(0, len(fields) - 4, 4)}
        error, end = noted.get("ERR"), noted.get("EXIT")
        # An error that the script went on from is not why it ended.
        if error and error.command.strip() and error.file == script_path and (not end or end.command == error.command):
            number = int(error.line) if error.line.isdecimal() else 0
            text = "".join(self._lines[number - 1 : number]).strip()
            # Of a pipeline, bash names only the last command.
            return Place(number, text if "|" in text else error.command)
        if not (end and end.command.strip()):
            return None
        numbers = [number for number, line in enumerate(self._lines, 1) if end.command in line]
        return Place(numbers[0] if len(numbers) == 1 else 0, end.command)


@contextlib.contextmanager
def tracing(script: object, user: pwd.struct_passwd | None, layout: Layout, env: Mapping[str, str]) -> Iterator[Tracer]:
    if not isinstance(script, str) or not re.search(r"\bbash\b", " ".join(interpreter_of(script) or SHELL)):
        yield Tracer()
        return
    with private_file("", user, layout) as notes, private_file(_prelude(script, notes, env), user, layout) as prelude:
        yield Tracer(script, notes, prelude)


def _prelude(script: str, notes: str, env: Mapping[str, str]) -> str:
    path = shlex.quote(notes)
    lines = [
        f"trap {shlex.quote(_NOTE.format('ERR', '>|', path))} ERR",
        f"trap {shlex.quote(_NOTE.format('EXIT', '>>', path))} EXIT",
    ]
    if not re.search(r"\bERR\b", script):  # it would pass the script's own trap down to functions too
        lines.append("set -E")
    if own := env.get("BASH_ENV"):
        lines.append(f'BASH_ENV={shlex.quote(own)}; [[ ! -e $BASH_ENV ]] || . "$BASH_ENV"')
    else:
        lines.append("unset BASH_ENV")
    return "\n".join(lines) + "\n"
