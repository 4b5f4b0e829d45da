"""Finds the userdata's own calls of bootstrap-agent, and what is wrong with them.

"The line" is the call `bootstrap-agent run --after-cloud-init`.
An "open word" is one that begins with a variable, so that it may turn out to be any flags, or nothing.
"""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Iterator, Sequence
from typing import Callable, NamedTuple

from agent.config.problems import Position, Problem
from agent.errors import AgentError
from agent.tools.preflight.placeholders import DIRECTIVE, UNKNOWN
from agent.tools.preflight.programs import AGENT, SHELLS, Program
from agent.tools.preflight.shell import ASSIGNMENT, Command, commands_in

LINE_FLAG = "--after-cloud-init"
# This is the command line's own parser. It takes a command and its arguments, and raises for bad usage.
Parse = Callable[[Sequence[str]], argparse.Namespace]

_DETACHERS = ("setsid", "systemd-run")
_WRAPPERS = ("sudo", "exec", "env", "nohup", "time", "nice", "timeout", *_DETACHERS)
# These flags of the wrappers take the next word as their value.
_FLAGS_WITH_VALUE = ("-u", "-g", "-s", "--unit", "--user")


class Call(NamedTuple):
    arguments: list[str]  # The first is the command.
    program: Program
    position: Position
    start: int = 0  # This is an offset in the program's text.
    is_certain: bool = True  # No condition can skip it.
    is_background: bool = False

    @property
    def is_line(self) -> bool:
        return self.arguments[0] == "run" and LINE_FLAG in self.arguments

    @property
    def asks_for_help(self) -> bool:
        return any(_is_help_flag(word) for word in self.arguments)


def _is_help_flag(word: str) -> bool:
    is_abbreviation = len(word) > len("--") and "--help".startswith(word)
    return word.startswith("-h") or is_abbreviation


def calls_in(program: Program) -> list[Call]:
    if program.is_config:
        return list(_interpreter_call(program))
    if not program.is_shell or AGENT not in program.source.text:
        return []
    calls: list[Call] = []
    has_branches = bool(DIRECTIVE.search(program.source.text))
    follows_call = False
    for command in commands_in(program.source.text):
        # The line exits 0, so what && joins to it runs.
        is_skippable = command.follows == "||" or (command.follows == "&&" and not follows_call)
        is_certain = not (command.is_nested or is_skippable or has_branches)
        position = program.source.position_at(command.start)
        made = list(_calls_by(command))
        for arguments, is_background in made:
            calls.append(Call(arguments, program, position, command.start, is_certain, is_background))
        follows_call = bool(made) and is_certain
    return calls


def wrong_flags(call: Call, parse: Parse) -> Iterator[Problem]:
    command = call.arguments[0]
    if UNKNOWN in command or call.asks_for_help:
        return
    try:
        parse(_with_open_words(call.arguments))
    except AgentError as error:
        if _holds_whatever_the_variables_are(error.message, call.arguments):
            message = f"{AGENT} {command}: {error.message}; {error.hint}"
            yield Problem(call.position, message.replace(UNKNOWN, "..."))


def mutual_waits(calls: Sequence[Call]) -> Iterator[Problem]:
    """The launch that the line starts waits for cloud-init, which waits for each call in the foreground."""
    line = None
    plain_run = None
    for call in calls:
        if call.is_line and plain_run:
            message = f"the line comes too late, as the `run` at {plain_run.position} is the instance's launch"
            yield _conflict(plain_run, call, f"{message}: keep one call, with both {LINE_FLAG} and the config")
        elif call.is_line:
            line = line or call
        elif line and _is_plain_run(call):
            message = f"this `run` and the line at {line.position} would wait for each other, so the launch fails"
            yield _conflict(line, call, f"{message}: keep one call, with both {LINE_FLAG} and the config")
        elif line and _is_waiting_status(call):
            message = f"`status --wait` waits for the launch, and the line at {line.position} has that wait for this"
            yield _conflict(line, call, f"{message}: remove it, or call it from outside the userdata")
        elif _is_plain_run(call):
            plain_run = plain_run or call


def _conflict(first: Call, second: Call, message: str) -> Problem:
    # A variable may hold a flag that changes what the call does.
    has_open_word = _may_hold_flag(first) or _may_hold_flag(second)
    has_race = any(call.is_background and not call.is_line for call in (first, second))
    is_certain = first.is_certain and second.is_certain and not has_open_word and not has_race
    return Problem(second.position, message, warning=not is_certain)


def _may_hold_flag(call: Call) -> bool:
    if call.is_line:
        return False
    for before, word in zip(call.arguments, call.arguments[1:]):
        is_value_of_flag = before.startswith("-")
        if word == UNKNOWN and not is_value_of_flag:
            return True
    return False


def _is_plain_run(call: Call) -> bool:
    return call.arguments[0] == "run" and "--again" not in call.arguments and not call.asks_for_help


def _is_waiting_status(call: Call) -> bool:
    return call.arguments[0] == "status" and "--wait" in call.arguments and not call.is_background


def _with_open_words(arguments: Sequence[str]) -> list[str]:
    """Treat a flag whose name is partly unknown as wholly unknown."""
    return [UNKNOWN if re.match(f"-[^=]*{UNKNOWN}", word) else word for word in arguments]


def _holds_whatever_the_variables_are(message: str, arguments: Sequence[str]) -> bool:
    """Return whether a usage error is sure. Beside an open word, only a fault in one flag is."""
    if re.match(r"unrecognized arguments:.* --?[a-zA-Z]", message):
        return True
    if UNKNOWN in message or repr(UNKNOWN).strip("'") in message:
        return False
    has_open_word = any(word.startswith(UNKNOWN) for word in _with_open_words(arguments))
    return not has_open_word or message.startswith(("argument -", "no such option"))


def _interpreter_call(program: Program) -> Iterator[Call]:
    """The kernel adds the file's own path to the words of its #! line."""
    words = program.interpreter
    for index, word in enumerate(words):
        if os.path.basename(word) == AGENT:
            arguments = words[index + 1 :] or ["run"]
            yield Call([*arguments, program.name], program, program.source.position())
            return


def _calls_by(command: Command) -> Iterator[tuple[list[str], bool]]:
    """Yield the arguments of each call that the command makes, with whether that call is in the background."""
    words = _unwrapped(command.words)
    wrappers = command.words[: len(command.words) - len(words)]
    is_background = command.is_background or any(os.path.basename(word) in _DETACHERS for word in wrappers)
    if len(words) < 2:
        return
    name = os.path.basename(words[0])
    if name == AGENT:
        arguments = words[1:]
        is_path = "/" in arguments[0] or "." in arguments[0]
        if is_path:
            # `bootstrap-agent CONFIG` is short for `bootstrap-agent run CONFIG`.
            arguments = ["run", *arguments]
        yield arguments, is_background
    elif name in SHELLS and len(words) > 2 and re.fullmatch(r"-\w*c\w*", words[1]):
        for inner in commands_in(words[2]):
            for arguments, is_inner_background in _calls_by(inner):
                yield arguments, is_background or is_inner_background


def _unwrapped(words: list[str]) -> list[str]:
    """Drop the assignments, and the wrappers such as sudo, that come before the program itself."""
    index = 0
    while index < len(words):
        word = words[index]
        name = os.path.basename(word)
        is_wrappers_argument = index > 0 and bool(re.match(r"[-\d]", word))
        if name == "cloud-init-per":
            # A frequency and a name come before its command.
            index += 3
        elif word in _FLAGS_WITH_VALUE:
            index += 2
        elif name in _WRAPPERS or ASSIGNMENT.match(word) or is_wrappers_argument:
            index += 1
        else:
            break
    return words[index:]
