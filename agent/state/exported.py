"""Keeps the variables that the userdata exported. A runner that a unit or a later boot starts would lack them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping

from agent.host.process import SYSTEMD_VARIABLE_PREFIXES
from agent.promise.phases import LAUNCH, RERUN
from agent.state.formats import DAMAGE
from agent.state.request import KEY_VARIABLES, agent_environment
from agent.state.run import Run
from agent.state.store import EXPORTED, INHERITED, Unreadable

_SET_BY_THE_SHELL = ("_", "OLDPWD", "PWD", "SHLVL")


def leave_for_runner(run: Run) -> None:
    """Leave all the variables for a detached runner, which has yet to read the config. They stay in memory, in /run."""
    run.store.remember(INHERITED, _own_variables())


def keep_mentioned(run: Run, options: object) -> None:
    """Store the variables that these options mention, and give this process those that an earlier process stored."""
    if run.record.phase not in (LAUNCH, RERUN):
        return

    try:
        stored = dict(run.store.private(EXPORTED) or {})
    except DAMAGE as error:
        raise Unreadable(run.store.directory / f"{EXPORTED}.json") from error

    mentioned = set(_identifiers(options))
    exported = _exported(run)
    kept = {name: value for name, value in exported.items() if name in mentioned}
    kept.update(stored)
    if kept != stored:
        run.save_private(EXPORTED, kept)

    os.environ.update(kept)


def _exported(run: Run) -> dict[str, str]:
    is_first_process = run.record.boots == 1 and not run.record.handed_over
    if is_first_process:
        return _own_variables()
    return run.store.recall(INHERITED) or {}


def _own_variables() -> dict[str, str]:
    """Leave out the variables that steer the agent, which the request holds, and AWS keys, which are never stored."""
    left_out = {*_SET_BY_THE_SHELL, *KEY_VARIABLES, *agent_environment(os.environ)}
    own_prefixes = (*SYSTEMD_VARIABLE_PREFIXES, "BOOTSTRAP_AGENT_")

    variables = {}
    for name, value in os.environ.items():
        if name not in left_out and not name.startswith(own_prefixes):
            variables[name] = value
    return variables


def _identifiers(value: object) -> Iterator[str]:
    """Yield all that could be a variable's name, from every string at any depth."""
    if isinstance(value, str):
        yield from re.findall(r"\w+", value)
    elif isinstance(value, Mapping):
        yield from _identifiers(list(value.values()))
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from _identifiers(item)
