"""Starts the watcher, if a launch needs one. That is the process that stays behind to start later phases.

Each function tells whether nothing is left to do: the watcher is running, or none is needed.
"""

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

_FIRST_PAUSE_SECONDS = 1
_LONGEST_PAUSE_SECONDS = 20


def leave_watcher(run: Run, discovery: Discovery, deadline: Deadline) -> bool:
    """Ask the group whether it needs a watcher, and then see that one runs if anything does."""
    learn_watch_needs(run, discovery)
    return ensure_watcher_with_retries(run.machine, run.record, run.request, deadline)


def ensure_watcher_with_retries(machine: Machine, record: Record, request: Request, deadline: Deadline) -> bool:
    tries = 0
    while True:
        is_done = ensure_watcher(machine, record, request)
        if is_done:
            return True
        if deadline.stopped():
            return False

        tries += 1
        pause = bounds.backoff(tries, _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS, machine.jitter())
        # A watcher takes its lock as it starts. That ends this pause early, which `backoff.attempts` could not.
        watcher_lock = machine.watcher().lock
        machine.clock.wait(watcher_lock.holder, min(deadline.remaining(), pause))


def ensure_watcher(machine: Machine, record: Record, request: Request) -> bool:
    """Make one try, without waiting for the watcher to start."""
    is_needed = record.phase == LAUNCH and request.watch.needed
    if not is_needed:
        return True
    return machine.watcher().ensure()
