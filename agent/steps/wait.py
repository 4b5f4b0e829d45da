"""The `wait` step, which repeats a probe until it passes."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from agent.errors import Stopped, Transient
from agent.host.accounts import find_user
from agent.host.scripts import as_argv
from agent.steps.action import Action, Context
from agent.steps.options import ACCOUNT, BOOLEAN, DURATION, ENVIRONMENT, PATH, Expression, option
from agent.steps.probe import PROBE, run_probe
from agent.steps.run import refuse_secret_arguments

URL_PROBE_SECONDS = 10
COMMAND_PROBE_SECONDS = 60
FIRST_PAUSE_SECONDS = 0.05
LONGEST_PAUSE_SECONDS = 2
PAUSE_GROWTH = 1.3


@dataclass(frozen=True)
class Wait(Action):
    """Looks again and again until something is up, for as long as `timeout` or the deadline allows."""

    wait: Any = option(
        PROBE,
        "An http(s) URL that must answer 2xx, `tcp://host:port`, a path that must exist, or a command that must "
        "exit 0. Each look may take 10 s, or 60 s for a command, or `every` if that is longer.",
    )
    every: float | None = option(DURATION, "The pause between looks. By default it grows from 0.05 s to 2 s.", None)
    env: Mapping[str, str] | None = option(ENVIRONMENT, "Variables for a command.", None)
    as_: str | None = option(ACCOUNT, "The user to run a command as.", None)
    ca: str | None = option(PATH, "For https, trust this file's certificates in place of the system's.", None)
    insecure: bool = option(BOOLEAN, "For https, take any certificate, as that of a self-signed server.", False)

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        probe = given.get("wait")
        for key in ("env", "as"):
            if key in given and isinstance(probe, str):
                yield key, "goes only with a command: wait: {run: ...}"

        may_be_https = isinstance(probe, Expression) or str(probe).startswith("https://")
        for key in ("ca", "insecure"):
            if given.get(key) and not may_be_https:
                yield key, "goes only with an https:// URL"
        if "ca" in given and given.get("insecure") is True:
            yield "insecure", "cannot go with ca"

    @property
    def is_command(self) -> bool:
        return isinstance(self.wait, dict)

    def apply(self, context: Context) -> bool:
        if self.is_command:
            refuse_secret_arguments(self.wait["run"], "wait", context)
        if self.as_:
            find_user(self.as_)  # This raises at once for an unknown user, which no wait would mend.

        pause = FIRST_PAUSE_SECONDS
        while True:
            problem = self.probe(context)
            if problem == "":
                return False

            # A probe that the step's own timeout cut short says less than the one before it.
            if not context.progress or not context.deadline.stopped():
                context.progress = problem or "the agent had no memory, process or file to look with"

            context.deadline.sleep(self.every or pause)
            pause = min(pause * PAUSE_GROWTH, LONGEST_PAUSE_SECONDS)
            if context.deadline.stopped():
                raise Transient("timeout", f"the last answer was: {context.progress}", "find out why it is not up")

    def probe(self, context: Context) -> str | None:
        """Probe once, and return what is wrong: nothing if it passes, and None if the trouble is the agent's own."""
        seconds: float = COMMAND_PROBE_SECONDS if self.is_command else URL_PROBE_SECONDS
        if self.every:
            seconds = max(seconds, self.every)
        deadline = context.deadline.at_most(seconds, Stopped("timeout", "no answer in time"))

        def run_command(command: Any) -> int:
            user = find_user(self.as_) if self.as_ else None
            with as_argv(command, user, context.layout) as argv:
                return context.run(argv, env=self.env, user=user, deadline=deadline)

        if self.ca and not os.path.exists(self.ca):
            # This is no error yet, as the server may write the file as it starts.
            return f"{self.ca} does not exist"
        trust = False if self.insecure else self.ca
        return run_probe(self.wait, deadline, run_command, trust)
