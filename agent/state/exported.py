"""The variables that the userdata exported. A runner that a unit or a later boot starts does not inherit them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping

from agent.host.process import OURS_ALONE
from agent.promise.phases import LAUNCH, RERUN
from agent.state.formats import DAMAGE
from agent.state.request import KEY_VARIABLES, agent_environment
from agent.state.run import Run
from agent.state.store import EXPORTED, INHERITED, Unreadable

_SET_BY_THE_SHELL = ("_", "OLDPWD", "PWD", "SHLVL")


def leave_for_runner(run: Run) -> None:
    """For a detached runner, which has yet to read the config. This copy is under /run, and so in memory."""
    run.store.remember(INHERITED, _own_variables())


def keep_mentioned(run: Run, options: object) -> None:
    """Store those that these options mention, and give this process those that an earlier one stored."""
    if run.record.phase not in (LAUNCH, RERUN):
        return
    try:
        stored = dict(run.store.private(EXPORTED) or {})
    except DAMAGE as error:
        raise Unreadable(run.store.directory / f"{EXPORTED}.json") from error
    words = set(_words(options))
    kept = {name: value for name, value in _exported(run).items() if name in words}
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
    """The request has those that steer the agent, and the AWS keys are never stored."""
    left_out = {*_SET_BY_THE_SHELL, *KEY_VARIABLES, *agent_environment(os.environ)}
    return {
        name: value
        for name, value in os.environ.items()
        if name not in left_out and not name.startswith((*OURS_ALONE, "BOOTSTRAP_AGENT_"))
    }


def _words(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield from re.findall(r"\w+", value)
    elif isinstance(value, Mapping):
        yield from _words(list(value.values()))
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from _words(item)
