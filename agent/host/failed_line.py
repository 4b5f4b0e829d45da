"""Learns the line at which a bash script failed, from traps that are set through BASH_ENV.

A script that the traps could affect runs without them.
"""

from __future__ import annotations

import contextlib
import pwd
import re
import shlex
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from agent.host.identity import read_stripped
from agent.host.layout import Layout
from agent.host.scripts import interpreter_of, private_file

_PLAIN_BASH = re.compile(r"(\S*/env )?(\S*/)?bash( -[eux]+)?")
_AFFECTED_BY_TRAPS = re.compile(
    r"""
    # With a trap, a subshell stays as the parent of its last command, and a signal to it misses that command.
      (?<![&|<>])&(?![&>]) | \$\{?! | \bcoproc\b | \bBASHPID\b
    # The script reads its own traps or options.
    | \btrap[ \t]*(-p|$|[|;)>]) | \$\{?- | \bSHELLOPTS\b | \bset[ \t]+[-+]o[ \t]*($|[|;)>])
    # A limit on file sizes, or a restricted shell, would keep the trap from writing its note.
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
    command: str  # This is empty for the script's own `exit`.


class _Note(NamedTuple):
    """What a trap wrote."""

    status: str
    line: str
    file: str
    command: str


class Tracer:
    """Holds the variables that set a script's traps, and reads what the traps wrote. With no arguments, it has none."""

    def __init__(self, script: str = "", notes_path: str = "", prelude_path: str = "") -> None:
        self._lines = script.split("\n")
        self._notes_path = notes_path
        self.variables = {"BASH_ENV": prelude_path} if prelude_path else {}

    def place(self, script_path: str, status: int) -> Place | None:
        """Return where the script failed, if that is certain."""
        notes = self._read_notes()
        at_error = notes.get("ERR")
        at_exit = notes.get("EXIT")

        if at_exit and at_exit.command.split()[:1] == ["exit"]:
            return self._place_of_exit(at_exit.command)
        if not at_error or not at_error.line.isdecimal():
            return None

        # An error that the script went on from is not why it ended.
        if at_error.status != str(status) or at_error.file != script_path:
            return None
        if at_exit and at_exit.command != at_error.command:
            return None
        return self._place_of_command(int(at_error.line), at_error.command)

    def _read_notes(self) -> dict[str, _Note]:
        """Return the last note of each trap. A note is the trap's name and then its fields, each ended by a NUL."""
        if not self._notes_path:
            return {}

        fields = read_stripped(self._notes_path).split("\0")
        width = 1 + len(_Note._fields)
        notes = {}
        for start in range(0, len(fields) - width, width):
            trap, *values = fields[start : start + width]
            notes[trap] = _Note(*values)
        return notes

    def _place_of_exit(self, command: str) -> Place | None:
        """bash gives no line for an `exit`, so the command must stand only once in the script."""
        numbers = [number for number, line in enumerate(self._lines, 1) if command in line]
        if len(numbers) != 1:
            return None
        return Place(numbers[0], "")

    def _place_of_command(self, last_line: int, command: str) -> Place:
        """Of a pipeline, bash names only the last command, so the whole of it is taken from the script."""
        first_line = last_line
        while self._continues_line_before(first_line):
            first_line -= 1

        lines = self._lines[first_line - 1 : last_line]
        text = " ".join(line.strip().removesuffix("\\") for line in lines)
        is_pipeline = "|" in text
        return Place(first_line, text if is_pipeline else command)

    def _continues_line_before(self, number: int) -> bool:
        if not 1 < number <= len(self._lines):
            return False
        line_before = self._lines[number - 2]
        return line_before.rstrip().endswith(("|", "\\"))


@contextlib.contextmanager
def tracing(script: object, user: pwd.struct_passwd | None, layout: Layout, env: Mapping[str, str]) -> Iterator[Tracer]:
    if not isinstance(script, str) or not _can_trace(script, env):
        yield Tracer()
        return

    with private_file("", user, layout) as notes_path:
        prelude = _prelude(script, notes_path)
        with private_file(prelude, user, layout) as prelude_path:
            yield Tracer(script, notes_path, prelude_path)


def _can_trace(script: str, env: Mapping[str, str]) -> bool:
    interpreter = " ".join(interpreter_of(script)) or "bash"
    if not _PLAIN_BASH.fullmatch(interpreter):
        return False
    if "BASH_ENV" in env or "POSIXLY_CORRECT" in env:
        return False
    return not _AFFECTED_BY_TRAPS.search(script)


def _prelude(script: str, notes_path: str) -> str:
    """Return the commands that bash runs before the script."""
    notes = shlex.quote(notes_path)
    commands = ["unset BASH_ENV", _trap("ERR", f">| {notes}")]

    # With -E, an ERR trap of the script's own would be passed down to its functions too.
    if not _MAY_TRAP_ERRORS.search(script):
        commands.append("set -E")
        if "trap" not in script:
            commands.append(_trap("EXIT", f">> {notes}"))

    return "{ " + "; ".join(commands) + "; } 2>/dev/null\n"


def _trap(kind: str, redirection: str) -> str:
    action = _TRAP.replace("KIND", kind).replace("INTO", redirection)
    return f"trap {shlex.quote(action)} {kind}"
