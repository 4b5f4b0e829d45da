"""The `run` step, which runs a script or a program."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass

from agent.errors import AgentError
from agent.host import process
from agent.host.accounts import find_user
from agent.host.failed_line import Place, tracing
from agent.host.scripts import as_argv
from agent.redaction import SECRETS
from agent.steps.action import Action, Context, failure
from agent.steps.options import ACCOUNT, COMMAND, ENVIRONMENT, IDENTIFIER, PATH, option
from agent.terminal import shorten

LARGEST_CAPTURE = 1 << 20
LONGEST_QUOTED_COMMAND = 160
LONGEST_INTERPRETER_LINE = 256
_COULD_NOT_START = (126, 127)  # A shell exits with these when a program cannot be run, or is not found.


@dataclass(frozen=True)
class Run(Action):
    """Runs a script or a program, with no stdin. It ends when its process does; a daemon that it leaves lives on."""

    repeatable = False

    run: str | tuple[str, ...] = option(
        COMMAND,
        "A string goes as written to `bash -e -o pipefail`, or to its own `#!` line. "
        "A list is an argv, expanded item by item.",
    )
    env: Mapping[str, str] | None = option(ENVIRONMENT, "Variables to add. This is how values reach a script.", None)
    as_: str | None = option(ACCOUNT, "The user to run as, with that user's groups and home.", None)
    cwd: str = option(PATH, "The working directory.", "/")
    creates: str | None = option(PATH, "Skip the step if this path exists.", None)
    capture: str | None = option(
        IDENTIFIER,
        "On success, put the trimmed stdout in `vars.NAME`. It survives a reboot.",
        None,
        literal=True,
    )

    def why_skip(self) -> str:
        if self.creates and os.path.exists(self.creates):
            return f"{self.creates} exists"
        return ""

    def apply(self, context: Context) -> bool:
        refuse_secret_arguments(self.run, "run", context)
        printed = bytearray()

        def keep(data: bytes) -> None:
            # One byte over the limit is kept, to show that the limit was passed.
            room = LARGEST_CAPTURE + 1 - len(printed)
            printed.extend(data[:room])

        self._execute(context, stdout=keep if self.capture else None)
        if len(printed) > LARGEST_CAPTURE:
            raise failure("it printed more than the 1 MiB that capture takes", "write the output to a file")
        if self.capture:
            context.captured[self.capture] = printed.decode("utf-8", "surrogateescape").strip()
        return True

    def rehearse(self, context: Context) -> None:
        refuse_secret_arguments(self.run, "run", context)

    def _execute(self, context: Context, stdout: process.Sink | None) -> None:
        user = find_user(self.as_) if self.as_ else None
        step_env = self.env or {}
        whole_env = {**os.environ, **context.env, **step_env}
        with (
            as_argv(self.run, user, context.layout) as argv,
            tracing(self.run, user, context.layout, whole_env) as trace,
        ):
            status = context.run(argv, env={**step_env, **trace.variables}, user=user, cwd=self.cwd, stdout=stdout)
            # A negative status is a death by a signal, for which no line is to blame.
            place = trace.place(argv[-1], status) if status > 0 else None
        if status != 0:
            raise self._exit_error(status, place, context)

    def _exit_error(self, status: int, place: Place | None, context: Context) -> AgentError:
        message, hint = process.describe_exit(status)
        if place:
            message += self._describe_place(place, context)
        if status in _COULD_NOT_START:
            hint = self._windows_script_hint() or hint
        return failure(message, hint)

    def _describe_place(self, place: Place, context: Context) -> str:
        is_one_line = "\n" not in str(self.run).strip()
        if is_one_line and not place.command:
            return ""  # For a script such as "exit 3", the status says it all.

        description = f" at line {place.line}"
        if context.is_sensitive:
            return description
        first_line = SECRETS.mask(place.command).partition("\n")[0]
        command = shorten(first_line, LONGEST_QUOTED_COMMAND)
        if command:
            description += f": {command}"
        return description

    def _windows_script_hint(self) -> str:
        """The kernel looks for an interpreter whose name ends in CR, and the shell then says "not found"."""
        arguments = self.run.split() if isinstance(self.run, str) else self.run
        for argument in arguments:
            path = os.path.join(self.cwd, argument.strip("\"';"))
            if _is_windows_script(path):
                return f"{path} has Windows line ends (CRLF), which spoil its #! line: save it with LF"
        return ""


def _is_windows_script(path: str) -> bool:
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        first_line = file.readline(LONGEST_INTERPRETER_LINE)
    return first_line.startswith(b"#!") and first_line.endswith(b"\r\n")


def refuse_secret_arguments(command: object, key: str, context: Context) -> None:
    if isinstance(command, tuple) and key in context.secret_options:
        raise secret_argument_error()


def secret_argument_error() -> AgentError:
    return failure(
        "an argument holds a secret, which every user could read in the process list",
        'pass it through env instead: env: {TOKEN: "{{ vars.token }}"}',
    )
