"""A warm pool stops the instance, which wipes its instance store. So the launch keeps what its steps left there."""

from __future__ import annotations

import contextlib

from agent.aws.group import read_return_state
from agent.backoff import first_answer
from agent.deadline import Deadline
from agent.errors import AgentError, Denied, explain
from agent.host import process
from agent.promise import bounds
from agent.promise.life import is_pooled
from agent.provision import instance_store
from agent.provision.store_files import HINT
from agent.provision.tools import Tools
from agent.signals.discovery import Discovery
from agent.state.run import Run
from agent.state.warning import warn

_NO_POOL = ""
_RUNNING = "Running"
_HIBERNATED = "Hibernated"


def keep_store_files(run: Run, discovery: Discovery, deadline: Deadline) -> None:
    """Raise if the instance is bound for a pool that would lose those files, and they cannot be kept."""
    layout = run.machine.layout
    if not layout.instance_store.exists() or not run.record.target:
        return
    example = instance_store.first_file(layout)
    if not example:
        return

    try:
        if is_pooled(run.record):
            pool_state = run.record.target.removeprefix("Warmed:") or "Stopped"
            _copy_for_pool(run, pool_state, deadline)
        else:
            # The copy may never be needed, so it leaves half of the time to `on_service`.
            spare_time = deadline.at_most(deadline.remaining() / 2)
            _copy_for_pool(run, _return_state(run, discovery, spare_time), spare_time)
    except (AgentError, OSError) as error:
        cause = explain(error, "step_failed")
        problem = f"the steps left files on the instance store, such as {example}, which a warm pool would wipe"
        message = f"{problem}; they cannot be kept: {cause.message}"
        if is_pooled(run.record):
            raise AgentError(cause.code, message, cause.hint or HINT) from error
        # An instance that goes straight into service may never see a pool.
        warn(run, "store_warning", message)


def drop_store_copy(run: Run, discovery: Discovery, deadline: Deadline) -> None:
    """Call this once the files are back. The copy may be large or hold a secret, so it stays only for another stop."""
    layout = run.machine.layout
    with contextlib.suppress(AgentError, OSError):
        has_copy = layout.instance_store.exists() and instance_store.has_copy(layout)
        if has_copy and _ask_return_state(discovery, deadline.at_most(bounds.CALL)) == _NO_POOL:
            instance_store.drop_copy(layout)


def _copy_for_pool(run: Run, pool_state: str, deadline: Deadline) -> None:
    if pool_state in (_NO_POOL, _RUNNING):
        return
    if pool_state == _HIBERNATED:
        hint = "use a pool of stopped or running instances"
        raise AgentError("step_failed", "nothing puts them back after a hibernation", hint)
    instance_store.keep_files(_tools(run, deadline), run.store.directory)


def _return_state(run: Run, discovery: Discovery, deadline: Deadline) -> str:
    """Return the state in which a scale-in would put the instance in the pool, or _NO_POOL.

    Raise if the group does not say. To copy on a guess could fill the root volumes of a whole throttled launch.
    """
    return first_answer(
        lambda: _ask_return_state(discovery, deadline.at_most(bounds.CALL)),
        deadline.at_most(bounds.SEARCH),
        first=1,
        longest=bounds.CALL,
        jitter=run.machine.jitter,
    )


def _ask_return_state(discovery: Discovery, deadline: Deadline) -> str:
    try:
        group = discovery.group_settings(deadline)
    except Denied:
        name = discovery.group(deadline)
        return read_return_state(discovery.call, name, deadline) if name else _NO_POOL
    return group.return_state if group else _NO_POOL


def _tools(run: Run, deadline: Deadline) -> Tools:
    def run_tool(argv: list[str], *, env: dict[str, str], output: process.Sink) -> int:
        return process.run(argv, deadline, output, env=process.environment(None, env), register=run.store.commands)

    # No step is running, so there is nowhere to show the tool's output or its progress.
    return Tools(run.machine.layout, deadline, lambda _output: None, run_tool, lambda _progress: None)
