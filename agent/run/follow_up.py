"""Leaves a watcher behind a launch, if there is anything for one to watch."""

from __future__ import annotations

from agent.deadline import Deadline
from agent.host.machine import Machine
from agent.promise import bounds
from agent.promise.phases import LAUNCH
from agent.promise.record import Record
from agent.run.watch_needs import learn_watch_needs
from agent.signals.discovery import Discovery
from agent.state.request import Request
from agent.state.run import Run

FIRST_PAUSE_SECONDS = 1
LONGEST_PAUSE_SECONDS = 20


def leave_watcher(run: Run, discovery: Discovery, patience: Deadline) -> bool:
    """Find out whether a watcher is needed, and start one if so. Return False if one is needed and is not running."""
    learn_watch_needs(run, discovery)
    return await_watcher(run.machine, run.record, run.request, patience)


def await_watcher(machine: Machine, record: Record, request: Request, patience: Deadline) -> bool:
    """Repeat `keep_watcher` until it returns True, or patience ends."""
    tries = 0
    while True:
        is_in_place = keep_watcher(machine, record, request)
        if is_in_place:
            return True
        if patience.stopped():
            return False

        # This is not `backoff.attempts`, as the pause must end as soon as the watcher is there.
        tries += 1
        pause = bounds.backoff(tries, FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS, machine.jitter())
        machine.clock.wait(machine.watcher().lock.holder, min(patience.remaining(), pause))


def keep_watcher(machine: Machine, record: Record, request: Request) -> bool:
    """Start a watcher if one is needed. Return False if one is needed and is not running yet."""
    if record.phase != LAUNCH or not request.watch.needed:
        return True
    return machine.watcher().ensure()
