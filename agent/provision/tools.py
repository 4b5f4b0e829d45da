"""The host's own programs, as one attempt at a step uses them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Callable, NamedTuple, TypeVar

from agent.deadline import Deadline
from agent.errors import AgentError, Stopped, Transient
from agent.host import process
from agent.host.layout import Layout
from agent.logs import log
from agent.retry import retry
from agent.terminal import shorten

T = TypeVar("T")
_KEPT_BYTES = 64 << 10
_LONGEST_QUOTED_LINE = 300
# Commands run in English, because their output is parsed.
_IN_ENGLISH = {"LC_ALL": "C.UTF-8", "LANGUAGE": ""}


def _log_warning(warning: str) -> None:
    log.warning("step_warning", detail=warning)


class Tools(NamedTuple):
    layout: Layout
    deadline: Deadline
    output: process.Sink  # This writes to the step's log.
    run: Callable[..., int]  # It takes (argv, env=, output=), and returns the command's exit status.
    show_progress: Callable[[str], None]
    warn: Callable[[str], None] = _log_warning  # This is for what is odd, but does not fail the step.

    def ask(self, *argv: str) -> process.Finished:
        """Run a command that changes nothing."""
        return process.read(argv, self.deadline)

    def read(self, *argv: str) -> str:
        """Return what such a command prints. A failure is an error, never an empty answer."""
        finished = self.ask(*argv)
        if finished.status != 0:
            raise AgentError("step_failed", complaint(argv[0], finished.status, finished.stderr))
        return finished.stdout

    def query(self, *argv: str, env: Mapping[str, str] | None = None) -> tuple[int, str]:
        """Run a command that changes nothing, but needs the config's `env`, as for a proxy.

        Returns its exit status and all of its output.
        """
        output = bytearray()
        status = self.run(argv, env=_in_english(env), output=output.extend)
        return status, output.decode("utf-8", "replace")

    def attempt(self, *argv: str, env: Mapping[str, str] | None = None) -> tuple[int, str]:
        """Run a command that changes the host. Returns its exit status and the end of its output."""
        tail = bytearray()

        def log_and_keep(data: bytes) -> None:
            self.output(data)
            tail.extend(data)
            del tail[:-_KEPT_BYTES]

        status = self.run(argv, env=_in_english(env), output=log_and_keep)
        return status, tail.decode("utf-8", "replace")

    def change(self, *argv: str, hint: str = "") -> None:
        """Run a command that changes the host, and raise AgentError if it fails."""
        status, output = self.attempt(*argv)
        if status != 0:
            raise AgentError("step_failed", complaint(argv[0], status, output), hint)

    def patiently(self, call: Callable[[], T], seconds: float = float("inf"), *, longest: float = 3) -> T:
        """Call until no Transient is raised. If time runs out, the error says what was in the way."""
        last_obstacle: Transient | None = None

        def call_and_report() -> T:
            nonlocal last_obstacle
            try:
                return call()
            except Transient as obstacle:
                last_obstacle = obstacle
                self.show_progress(obstacle.message)
                raise
            except Stopped:
                if last_obstacle is not None:
                    raise last_obstacle from None
                raise

        result = retry(call_and_report, self.deadline.at_most(seconds), longest=longest)
        self.show_progress("")
        return result


def _in_english(env: Mapping[str, str] | None) -> dict[str, str]:
    variables = dict(_IN_ENGLISH)
    if env:
        variables.update(env)
    return variables


def complaint(program: str, status: int, output: str, pattern: str = r"^(E|Error|error): ") -> str:
    """Describe a failed command in one line. It quotes the first line that matches `pattern`, or else the last."""
    message = f"{program} failed ({process.describe_exit(status)[0]})"
    lines = [line.strip() for line in output.splitlines() if line.strip() and "dmesg(1)" not in line]
    if not lines:
        return message

    matching = [line for line in lines if re.search(pattern, line)]
    quoted = matching[0] if matching else lines[-1]
    quoted = quoted.removeprefix(f"{program}: ")
    return f"{message}: {shorten(quoted, _LONGEST_QUOTED_LINE)}"
