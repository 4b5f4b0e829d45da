"""Learns where a bash script failed, by traps that come from BASH_ENV. Where they could change it, it goes without."""

from __future__ import annotations

import contextlib
import pwd
import re
import shlex
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from agent.host.identity import read_word
from agent.host.layout import Layout
from agent.host.scripts import interpreter_of, private_file

_PLAIN_BASH = re.compile(r"(\S*/env )?(\S*/)?bash( -[eux]+)?")
_WOULD_NOTICE = re.compile(
    r"""
    # With a trap, a subshell stays as the parent of its last command, and a signal to it misses that command.
      (?<![&|<>])&(?![&>]) | \$\{?! | \bcoproc\b | \bBASHPID\b
    # It looks at its own traps or options.
    | \btrap[ \t]*(-p|$|[|;)>]) | \$\{?- | \bSHELLOPTS\b | \bset[ \t]+[-+]o[ \t]*($|[|;)>])
    # It could not write the note.
    | \bulimit\s+-\w*f | \bset\s+-\w*r
    """,
    re.VERBOSE | re.MULTILINE,
)
_MAY_TRAP_ERRORS = re.compile(r"(?im)\b(err|source|eval)\b|(^|[\s;&|(])\.\s")
# Only a failure of the script's own process is written. The last word leaves $_ as it was, and the braces hide -x.
_TRAP = (
    r"""{ case $?:${BASHPID-} in 0:*) ;; *:"$$") builtin printf 'KIND\0%s\0%s\0%s\0%s\0%.0s' """
    r""""$?" "$LINENO" "${BASH_SOURCE-}" "$BASH_COMMAND" "$_" INTO || :;; esac; } 2>/dev/null"""
)


class Place(NamedTuple):
    line: int
    command: str  # empty for the script's own `exit`


class _Note(NamedTuple):
    status: str
    line: str
    file: str
    command: str


class Tracer:
    def __init__(self, script: str = "", notes: str = "", prelude: str = "") -> None:
        self._lines, self._notes = script.split("\n"), notes
        self.variables = {"BASH_ENV": prelude} if prelude else {}

    def place(self, script_path: str, status: int) -> Place | None:
        fields = read_word(self._notes).split("\0") if self._notes else []
        noted = {fields[start]: _Note(*fields[start + 1 : start + 5]) for start in range(0, len(fields) - 5, 5)}
        error, end = noted.get("ERR"), noted.get("EXIT")
        if end and end.command.split()[:1] == ["exit"]:
            numbers = [number for number, line in enumerate(self._lines, 1) if end.command in line]
            return Place(numbers[0], "") if len(numbers) == 1 else None
        # An error that the script went on from is not why it ended.
        if not error or (error.status, error.file) != (str(status), script_path) or not error.line.isdecimal():
            return None
        return None if end and end.command != error.command else self._whole_command(int(error.line), error.command)

    def _whole_command(self, last: int, command: str) -> Place:
        """Of a pipeline, bash names only the last command."""
        first = last
        while 1 < first <= len(self._lines) and self._lines[first - 2].rstrip().endswith(("|", "\\")):
            first -= 1
        text = " ".join(line.strip().removesuffix("\\") for line in self._lines[first - 1 : last])
        return Place(first, text if "|" in text else command)


@contextlib.contextmanager
def tracing(script: object, user: pwd.struct_passwd | None, layout: Layout, env: Mapping[str, str]) -> Iterator[Tracer]:
    is_bash = isinstance(script, str) and _PLAIN_BASH.fullmatch(" ".join(interpreter_of(script)) or "bash")
    if not is_bash or _WOULD_NOTICE.search(str(script)) or {"BASH_ENV", "POSIXLY_CORRECT"} & set(env):
        yield Tracer()
        return
    with private_file("", user, layout) as notes, private_file(_prelude(str(script), notes), user, layout) as prelude:
        yield Tracer(str(script), notes, prelude)


def _prelude(script: str, notes: str) -> str:
    commands = ["unset BASH_ENV", _trap("ERR", f">| {shlex.quote(notes)}")]
    if not _MAY_TRAP_ERRORS.search(script):  # else the script's own trap would be passed down to functions too
        commands.append("set -E")
        if "trap" not in script:
            commands.append(_trap("EXIT", f">> {shlex.quote(notes)}"))
    return f"{{ {'; '.join(commands)}; }} 2>/dev/null\n"


def _trap(kind: str, into: str) -> str:
    return f"trap {shlex.quote(_TRAP.replace('KIND', kind).replace('INTO', into))} {kind}"
