"""The health check. The launch, the watcher and the last check before a removal all run this same code."""

from __future__ import annotations

import pwd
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
from agent.steps.probe import run_probe
from agent.steps.wait import Wait

_ALWAYS_INHERITED = ("PATH", "LANG", "LC_ALL")
_ACCOUNT_VARIABLES = ("HOME", "USER", "LOGNAME")


@dataclass(frozen=True)
class HealthGate(Wait):
    """No config names this kind. The check must pass once, so that a mistyped one fails a launch, not the fleet."""

    def apply(self, context: Context) -> bool:
        self.rehearse(context)
        return super().apply(context)

    def rehearse(self, context: Context) -> None:
        names = ", ".join(context.health.get("left_out", ()))
        if names:
            context.output(f"[the check gets no secret that it does not name; health.env can add: {names}]\n".encode())

    def probe(self, context: Context) -> str | None:
        return check_health(context.health, context.layout, context.deadline, context.output, context.register)


def inherited(command: object) -> dict[str, str]:
    """Return what a check keeps of the launch's environment, which a unit lacks. The rest may hold secrets."""
    names = set(_ALWAYS_INHERITED)
    names.update(re.findall(r"\$\{?(\w+)", str(command)))
    names.difference_update(_ACCOUNT_VARIABLES, KEY_VARIABLES)
    return {name: value for name, value in process.environment(None, {}).items() if name in names}


def unused(variables: Iterable[str], command: str | Sequence[str]) -> list[str]:
    """Return the variables that the command does not name."""
    text = command if isinstance(command, str) else " ".join(command)
    named = set(re.findall(r"\w+", text))
    return [name for name in variables if name not in named]


def check_health(
    settings: Mapping[str, Any], layout: Layout, deadline: Deadline, output: process.Sink, register: Path | None = None
) -> str | None:
    """Return what is wrong: nothing if the check passes, and None if it could not be made.

    Where a value has changed since the launch, the application may know either one. So a pass with either will do.
    """
    renewed = settings.get("renewed")
    if renewed:
        problem = _check_once({**settings, **renewed}, layout, deadline, output, register)
        if not problem:
            return problem
    return _check_once(settings, layout, deadline, output, register)


def _check_once(
    settings: Mapping[str, Any], layout: Layout, deadline: Deadline, output: process.Sink, register: Path | None
) -> str | None:
    deadline = deadline.at_most(settings["timeout"], Stopped("timeout", "no answer in time"))
    check = settings["check"]

    def run_command(command: Any) -> int:
        user = find_user(settings["as_"]) if settings["as_"] else None
        env = _command_environment(settings, user)
        with as_argv(command, user, layout) as argv:
            return process.run(argv, deadline, output, env=env, user=user, register=register)

    problem = run_probe(check, deadline, run_command)
    has_secret_address = settings.get("is_secret") and isinstance(check, str)
    if problem and has_secret_address:
        # The watcher has looked nothing up, so it cannot tell which part of the address is the secret.
        SECRETS.hide([check, public_url(check)])
        return SECRETS.mask(problem)
    return problem


def _command_environment(settings: Mapping[str, Any], user: pwd.struct_passwd | None) -> dict[str, str]:
    whole = process.environment(user, {})
    if not settings.get("in_unit"):
        return {**whole, **settings["env"]}

    # The watcher's unit will have no more than these, so the launch must pass the check with no more either.
    account = {name: whole[name] for name in _ACCOUNT_VARIABLES if name in whole}
    return {**agent_environment(whole), **account, **settings["env"]}
