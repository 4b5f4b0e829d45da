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
from agent.steps.probe import PROBE, complaint
from agent.steps.run import refuse_secret_arguments

URL_PROBE_SECONDS, COMMAND_PROBE_SECONDS = 10, 60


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
        for key in ("env", "as"):
            if key in given and isinstance(given.get("wait"), str):
                yield key, "goes only with a command: wait: {run: ...}"
        probe = given.get("wait")
        for key in ("ca", "insecure"):
            if given.get(key) and not (isinstance(probe, Expression) or str(probe).startswith("https://")):
                yield key, "goes only with an https:// URL"
        if "ca" in given and given.get("insecure") is True:
            yield "insecure", "cannot go with ca"

    def apply(self, context: Context) -> bool:
        refuse_secret_arguments(isinstance(self.wait, dict) and self.wait["run"], "wait", context)
        if self.as_:
            find_user(self.as_)  # no wait would mend that
        pause = 0.05
        while (answer := self.look(context)) != "":
            # A look that the step's own timeout cut short says less than the one before it.
            if not (context.progress and context.deadline.stopped()):
                context.progress = answer or "the agent had no memory, process or file to look with"
            context.deadline.sleep(self.every or pause)
            pause = min(2, pause * 1.3)
            if context.deadline.stopped():
                raise Transient("timeout", f"the last answer was: {context.progress}", "find out why it is not up")
        return False

    def look(self, context: Context) -> str | None:
        seconds = max(self.every or 0, COMMAND_PROBE_SECONDS if isinstance(self.wait, dict) else URL_PROBE_SECONDS)
        bound = context.deadline.at_most(seconds, Stopped("timeout", "no answer in time"))

        def run(command: Any) -> int:
            user = find_user(self.as_) if self.as_ else None
            with as_argv(command, user, context.layout) as argv:
                return context.run(argv, env=self.env, user=user, deadline=bound)

        if self.ca and not os.path.exists(self.ca):  # the server may write it as it starts
            return f"{self.ca} does not exist"
        return complaint(self.wait, bound, run, False if self.insecure else self.ca)
