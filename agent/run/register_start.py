"""Starts the `register` phase, for a run that has succeeded. This can be repeated."""

from __future__ import annotations

from agent.deadline import Deadline
from agent.promise import bounds
from agent.promise.phases import REGISTER
from agent.promise.record import Record
from agent.promise.standing import Role
from agent.run.entry import NewRun, Stores, enter
from agent.state.run import Run

_LEAST_SECONDS = 1  # Even a launch that used up its deadline asks the balancers once.


def begin_register(parts: Stores, launch: Run, deadline: Deadline) -> bool:
    """Tell whether the phase is stored and guarded, so that it no longer needs the process that calls this."""
    machine = parts.machine
    store = parts.store(REGISTER)
    guard = machine.guard(REGISTER)

    if not _follows(store.peek(), launch):
        _queue(parts, launch)
    record = store.peek()
    if not record or not _follows(record, launch):
        return False  # The phase's last run is still in the way.
    if not record.owes:
        return True

    guard.ensure()
    machine.runner(REGISTER).ensure()

    def is_safe() -> bool:
        stored = store.peek()
        has_ended = stored is not None and not stored.owes
        return has_ended or guard.lock.holder() is not None

    return machine.clock.wait(is_safe, deadline.remaining())


def _follows(register: Record | None, launch: Run) -> bool:
    """A register run takes the number of the run that it follows. One with a higher number has made ours needless."""
    return register is not None and register.number >= launch.record.number


def _queue(parts: Stores, launch: Run) -> None:
    record = launch.record
    seconds_left = max(_LEAST_SECONDS, record.deadline - record.seconds)
    request = launch.request._replace(deadline=seconds_left, balancers=record.balancers or ())
    new_run = NewRun(number=record.number, instance_id=record.instance_id, target=record.target, queued=True)

    entry = enter(parts, parts.store(REGISTER), Role.STARTER, request, new_run=new_run)
    if entry.run:
        allow_whole_wait(entry.run)
        entry.run.lock.release()


def allow_whole_wait(run: Run) -> None:
    """Until this time, a runner that dies is replaced. After it, the guard fails the run."""
    seconds = run.request.deadline or bounds.DEFAULT_DEADLINE
    run.allow_until(run.record.origin + seconds + bounds.OVERTIME)
