"""A warm pool stops the instance, which wipes its instance store. So the launch keeps what its steps left there."""

from __future__ import annotations

from agent.deadline import Deadline
from agent.errors import AgentError, Transient, explain
from agent.host import process
from agent.logs import log
from agent.promise import bounds
from agent.promise.life import is_pooled
from agent.provision import instance_store
from agent.provision.store_files import HINT
from agent.provision.tools import Tools
from agent.signals.discovery import Discovery
from agent.state.run import Run


def keep_store_files(run: Run, discovery: Discovery, deadline: Deadline) -> None:
    """Raise if the instance is bound for a pool that would lose those files, and they cannot be kept."""
    layout = run.machine.layout
    if not layout.instance_store.exists():
        return
    example = instance_store.first_file(layout)
    if not example or not _may_be_stopped(run, discovery, deadline):
        return

    problem = f"the steps left files on the instance store, such as {example}, which the warm pool would wipe"
    if run.record.target == "Warmed:Hibernated":
        message = f"{problem}; they cannot be put back after a hibernation"
        raise AgentError("step_failed", message, "use a pool of stopped or running instances")

    try:
        instance_store.keep_files(_tools(run, deadline), run.store.directory)
    except (AgentError, OSError) as error:
        cause = explain(error, "step_failed")
        message = f"{problem}; they cannot be copied: {cause.message}"
        if is_pooled(run.record):
            raise AgentError(cause.code, message, cause.hint or HINT) from error
        # An instance that goes straight into service may never see the pool.
        run.warn(message)
        log.warning("store_warning", detail=message)


def _may_be_stopped(run: Run, discovery: Discovery, deadline: Deadline) -> bool:
    if is_pooled(run.record):
        return run.record.target != "Warmed:Running"
    if not run.record.target:
        return False
    try:
        return discovery.returns_to_pool(deadline.at_most(bounds.CALL))
    except AgentError as error:
        return isinstance(error, Transient)  # A role that may not ask must not cost every launch a copy.


def _tools(run: Run, deadline: Deadline) -> Tools:
    def run_tool(argv: list[str], *, env: dict[str, str], output: process.Sink) -> int:
        return process.run(argv, deadline, output, env=process.environment(None, env), register=run.store.commands)

    return Tools(run.machine.layout, deadline, lambda _output: None, run_tool, lambda _progress: None)
