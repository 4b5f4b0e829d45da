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
        return f"{self.creates} exists" if self.creates and os.path.exists(self.creates) else ""

    def apply(self, context: Context) -> bool:
        refuse_secret_arguments(self.run, "run", context)
        user = find_user(self.as_) if self.as_ else None
        printed = bytearray()

        def keep(data: bytes) -> None:
            printed.extend(data[: LARGEST_CAPTURE + 1 - len(printed)])

        variables = {**os.environ, **context.env, **(self.env or {})}
        with (
            as_argv(self.run, user, context.layout) as argv,
            tracing(self.run, user, context.layout, variables) as trace,
        ):
            env = {**(self.env or {}), **trace.variables}
            status = context.run(argv, env=env, user=user, cwd=self.cwd, stdout=keep if self.capture else None)
            place = trace.place(argv[-1], status) if status > 0 else None
        if status != 0:
            what, hint = process.describe_exit(status)
            what += self._in_words(place, context) if place else ""
            raise failure(what, (status in (126, 127) and self._windows_script_hint()) or hint)
        if len(printed) > LARGEST_CAPTURE:
            raise failure("it printed more than the 1 MiB that capture takes", "write the output to a file")
        if self.capture:
            context.captured[self.capture] = printed.decode("utf-8", "surrogateescape").strip()
        return True

    def rehearse(self, context: Context) -> None:
        refuse_secret_arguments(self.run, "run", context)

    def _in_words(self, place: Place, context: Context) -> str:
        if not place.command and "\n" not in str(self.run).strip():  # "exit 3" says it all
            return ""
        command = "" if context.is_sensitive else shorten(SECRETS.mask(place.command).partition("\n")[0], 160)
        return f" at line {place.line}" + (f": {command}" if command else "")

    def _windows_script_hint(self) -> str:
        """The kernel looks for an interpreter whose name ends in CR, and the shell then says "not found"."""
        for word in self.run.split() if isinstance(self.run, str) else self.run:
            path = os.path.join(self.cwd, word.strip("\"';"))
            if os.path.isfile(path) and os.access(path, os.R_OK):
                with open(path, "rb") as file:
                    first_line = file.readline(256)
                if first_line.startswith(b"#!") and first_line.endswith(b"\r\n"):
                    return f"{path} has Windows line ends (CRLF), which spoil its #! line: save it with LF"
        return ""


def refuse_secret_arguments(command: object, key: str, context: Context) -> None:
    if isinstance(command, tuple) and key in context.secret_options:
        raise secret_argument_error()


def secret_argument_error() -> AgentError:
    return failure(
        "an argument holds a secret, which every user could read in the process list",
        'pass it through env instead: env: {TOKEN: "{{ vars.token }}"}',
    )
