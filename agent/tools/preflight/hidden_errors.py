"""Finds a shell script that goes on after a failure, so that only its last command decides how it ends."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from agent.config.problems import Problem
from agent.tools.preflight.calls import Call
from agent.tools.preflight.programs import Program
from agent.tools.preflight.shell import ASSIGNMENT, Command, commands_in

_ERREXIT = re.compile(r"-[a-zA-Z]*e[a-zA-Z]*|errexit")
_CANNOT_FAIL = ("set", "export", "exec", "exit", "local", "readonly", "shopt", "trap", "true", "umask", ":")


def hidden_errors(program: Program, calls: Sequence[Call]) -> Iterator[Problem]:
    if not program.is_shell or _has_errexit(program.interpreter[1:]):
        return
    commands = [command for command in commands_in(program.source.text) if command.words]
    if any(_stops_at_errors(command) for command in commands):
        return

    # `run --after-cloud-init` always exits 0, so it has no failure to hide.
    agent_starts = {call.start for call in calls if call.is_line and call.program is program}
    for command, following in zip(commands, commands[1:]):
        is_heeded = command.is_tested or "$?" in program.source.text[following.start : following.end]
        is_last = command.statement == following.statement or following.start < command.end
        if is_heeded or is_last:
            continue
        if command.start in agent_starts or not _can_fail(command):
            continue
        yield Problem(program.source.position_at(command.start), _advice(program), warning=True)
        return


def _advice(program: Program) -> str:
    subject = program.name if program.is_list else "the script"
    remedy = "make `set -e` its first item" if program.is_list else "begin it with `set -e`"
    return (
        f"if this command fails, {subject} goes on, and only its last command counts: "
        f"{remedy}, or prove that the host works with `run --ready`"
    )


def _has_errexit(options: Sequence[str]) -> bool:
    return any(_ERREXIT.fullmatch(option) for option in options)


def _stops_at_errors(command: Command) -> bool:
    name, *arguments = command.words
    if name == "trap":
        return "ERR" in arguments
    return name in ("set", "shopt") and _has_errexit(arguments)


def _can_fail(command: Command) -> bool:
    words = [word for word in command.words if not ASSIGNMENT.match(word)]
    return bool(words) and words[0] not in _CANNOT_FAIL and not command.is_background
