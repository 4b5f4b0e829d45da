"""Leaves a watcher behind a launch, if there is anything for one to watch. In doubt there is."""

from __future__ import annotations

import contextlib
import itertools

from agent.deadline import Deadline
from agent.errors import AgentError
from agent.host.machine import Machine
from agent.promise import bounds
from agent.promise.life import is_pooled
from agent.promise.phases import LAUNCH
from agent.promise.record import RUNNING, Record
from agent.signals.discovery import Discovery
from agent.state.request import Request
from agent.state.run import Run


def ask_group(run: Run, discovery: Discovery) -> None:
    """Learn whether a hook or a warm pool can call on this instance again."""
    if run.record.phase != LAUNCH or is_pooled(run.record) or not _may_be_in_group(run, discovery):
        return
    if discovery.calls_again is None:
        with contextlib.suppress(AgentError):
            discovery.note_calls_again(_calls_again(run.request, discovery, run.machine.deadline(bounds.CALL)))
    if discovery.calls_again is not None or run.record.state != RUNNING:
        run.watch(group=discovery.calls_again is not False or is_pooled(run.record))


def keep_watcher(machine: Machine, record: Record, request: Request) -> bool:
    """Start one if it is needed and is not there. Tells whether all is as it should be."""
    return record.phase != LAUNCH or not request.watch.needed or machine.watcher().ensure()


def await_watcher(machine: Machine, record: Record, request: Request, patience: Deadline) -> bool:
    tries = itertools.count(1)
    while not keep_watcher(machine, record, request):
        if patience.stopped():
            return False
        pause = min(patience.remaining(), bounds.backoff(next(tries), 1, 20, machine.jitter()))
        machine.clock.wait(machine.watcher().lock.holder, pause)
    return True


def leave_watcher(run: Run, discovery: Discovery, patience: Deadline) -> bool:
    ask_group(run, discovery)
    return await_watcher(run.machine, run.record, run.request, patience)


def _may_be_in_group(run: Run, discovery: Discovery) -> bool:
    """A silent verdict has had no listener look for the group, so IMDS is asked here."""
    if discovery.seems_in_group():
        return True
    if run.record.is_silent and run.record.instance_id and not run.request.watch.needed:
        return discovery.target(run.machine.deadline(bounds.CALL)) != ""  # None is doubt
    return False


def _calls_again(request: Request, discovery: Discovery, deadline: Deadline) -> bool:
    if discovery.was_throttled:  # other instances need these calls for their answers, and an idle watcher costs less
        return True
    listening, launch_hooks = request.listening, []
    if not discovery.group(deadline):
        raise AgentError("aws_error", "the group does not list this instance yet")
    if listening.lifecycle:
        if discovery.hooks(False, listening.terminate_hooks, deadline)[0]:
            return True
        launch_hooks = discovery.hooks(True, listening.hooks, deadline)[0]
    return bool(launch_hooks or request.watch.on_service) and discovery.returns_to_pool(deadline)
