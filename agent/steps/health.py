"""The health check. The launch, the watcher and the last look before a removal all make this same one."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agent.deadline import Deadline
from agent.errors import Stopped
from agent.host import process
from agent.host.accounts import find_user
from agent.host.layout import Layout
from agent.host.scripts import as_argv
from agent.redaction import SECRETS, public_url
from agent.state.request import KEY_VARIABLES, agent_environment
from agent.steps.action import Context
from agent.steps.probe import complaint
from agent.steps.wait import Wait

_ACCOUNT = ("HOME", "USER", "LOGNAME")


@dataclass(frozen=True)
class HealthGate(Wait):
    """No config names this kind. The check must pass once, so that a mistyped one fails a launch, not the fleet."""

    def apply(self, context: Context) -> bool:
        self.rehearse(context)
        return super().apply(context)

    def rehearse(self, context: Context) -> None:
        if names := ", ".join(context.health.get("left_out", ())):
            context.output(f"[the check gets no secret that it does not name; health.env can add: {names}]\n".encode())

    def look(self, context: Context) -> str | None:
        return check_health(context.health, context.layout, context.deadline, context.output, context.register)


def inherited(command: object) -> dict[str, str]:
    """What a check keeps of the launch's environment, which a unit would not have. The rest may hold secrets."""
    wanted = {"PATH", "LANG", "LC_ALL", *re.findall(r"\$\{?(\w+)", str(command))} - {*_ACCOUNT, *KEY_VARIABLES}
    return {name: value for name, value in process.environment(None, {}).items() if name in wanted}


def unused(variables: Iterable[str], command: str | Sequence[str]) -> list[str]:
    """Those that the command does not name."""
    words = set(re.findall(r"\w+", command if isinstance(command, str) else " ".join(command)))
    return [name for name in variables if name not in words]


def check_health(
    settings: Mapping[str, Any], layout: Layout, deadline: Deadline, output: process.Sink, register: Path | None = None
) -> str | None:
    """What is wrong; empty if it passes, and None if the check could not be made."""
    deadline = deadline.at_most(settings["timeout"], Stopped("timeout", "no answer in time"))

    def run(command: Any) -> int:
        user = find_user(settings["as_"]) if settings["as_"] else None
        own = process.environment(user, {})
        if settings.get("in_unit"):  # the watcher will have no more than this, so nor may the launch
            own = {**agent_environment(own), **{name: own[name] for name in _ACCOUNT if name in own}}
        with as_argv(command, user, layout) as argv:
            return process.run(argv, deadline, output, env={**own, **settings["env"]}, user=user, register=register)

    answer = complaint(settings["check"], deadline, run)
    if answer and settings.get("is_secret") and isinstance(settings["check"], str):
        # The watcher has looked nothing up, so it cannot tell which part of the address is the secret.
        SECRETS.hide([settings["check"], public_url(settings["check"])])
        return SECRETS.mask(answer)
    return answer
