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
_IN_ENGLISH = {"LC_ALL": "C.UTF-8", "LANGUAGE": ""}  # as what a command says is read


def _log_warning(warning: str) -> None:
    log.warning("step_warning", detail=warning)


class Tools(NamedTuple):
    layout: Layout
    deadline: Deadline
    output: process.Sink  # the step's log
    run: Callable[..., int]  # (argv, env=, output=) to an exit status, for what changes the host
    show_progress: Callable[[str], None]
    warn: Callable[[str], None] = _log_warning  # for what is odd, but does not fail the step

    def ask(self, *argv: str) -> process.Finished:
        """For a command that only looks."""
        return process.read(argv, self.deadline)

    def read(self, *argv: str) -> str:
        """What it prints. A look that failed is an error, never an empty answer."""
        finished = self.ask(*argv)
        if finished.status != 0:
            raise AgentError("step_failed", complaint(argv[0], finished.status, finished.stderr))
        return finished.stdout

    def look(self, *argv: str, env: Mapping[str, str] | None = None) -> tuple[int, str]:
        """For a command that only looks, but needs the config's `env`, as for a proxy. Returns all that it said."""
        said = bytearray()
        status = self.run(argv, env={**_IN_ENGLISH, **(env or {})}, output=said.extend)
        return status, said.decode("utf-8", "replace")

    def attempt(self, *argv: str, env: Mapping[str, str] | None = None) -> tuple[int, str]:
        """For a command that changes the host. Returns its exit status and the end of what it said."""
        said = bytearray()

        def keep(data: bytes) -> None:
            self.output(data)
            said.extend(data)
            del said[:-_KEPT_BYTES]

        status = self.run(argv, env={**_IN_ENGLISH, **(env or {})}, output=keep)
        return status, said.decode("utf-8", "replace")

    def change(self, *argv: str, hint: str = "") -> None:
        status, said = self.attempt(*argv)
        if status != 0:
            raise AgentError("step_failed", complaint(argv[0], status, said), hint)

    def patiently(self, call: Callable[[], T], seconds: float = float("inf"), *, longest: float = 3) -> T:
        """Call until no Transient is raised. If time runs out, the error says what was in the way."""
        obstacles: list[Transient] = []

        def noted() -> T:
            try:
                return call()
            except Transient as obstacle:
                obstacles[:] = [obstacle]
                self.show_progress(obstacle.message)
                raise
            except Stopped:
                if obstacles:
                    raise obstacles[0] from None
                raise

        result = retry(noted, self.deadline.at_most(seconds), longest=longest)
        self.show_progress("")
        return result


def complaint(program: str, status: int, said: str, telling: str = r"^(E|Error|error): ") -> str:
    """One line for a failed command: the first that matches `telling`, else the last."""
    lines = [line.strip() for line in said.splitlines() if line.strip() and "dmesg(1)" not in line]
    line = next((line for line in lines if re.search(telling, line)), lines[-1] if lines else "")
    what = f"{program} failed ({process.describe_exit(status)[0]})"
    return f"{what}: {shorten(line.removeprefix(f'{program}: '), 300)}" if line else what
