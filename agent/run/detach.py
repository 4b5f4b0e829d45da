"""`run --detach`: gives a new run to a process of its own."""

from __future__ import annotations

import contextlib

from agent.errors import AgentError
from agent.host.machine import runner_unit
from agent.promise.standing import BEGIN, Role
from agent.run.entry import Entry, enter
from agent.run.parts import Parts
from agent.state.exported import leave_for_runner
from agent.state.reasons import reason_of
from agent.state.run import Run

UNIT_SECONDS = 10  # For the runner's unit to take the run up, before a plain process is started in its place.
ASK_AGAIN_SECONDS = 1
DETACH_SECONDS = 30  # For any runner to take it up.


def detach_run(parts: Parts, run: Run) -> Entry | None:
    """Return None once the run is another process's. Otherwise it comes back refused, for the caller to fail it."""
    try:
        parts.save_local_config(run)
    except AgentError as error:
        run.amend(refusal=reason_of(error))
        return Entry(BEGIN, None, run)

    leave_for_runner(run)
    run.hand_over()
    _start_unit(run)
    if not _is_taken_up(run):
        with contextlib.suppress(OSError):
            run.machine.start("_run", run.store.phase)

    is_taken_up = run.clock.wait(lambda: _is_taken_up(run), DETACH_SECONDS)
    if is_taken_up:
        return None
    return _take_back(parts, run)


def _start_unit(run: Run) -> None:
    """systemd is asked again and again, as the unit of a runner that stepped aside may not have ended yet."""
    machine = run.machine
    patience = machine.deadline(UNIT_SECONDS if machine.has_units() else 0)  # The unit's job may be stuck.
    while not _is_taken_up(run) and not patience.stopped():
        problem = machine.start_unit(runner_unit(run.store.phase), UNIT_SECONDS)
        if problem:
            return
        machine.clock.wait(lambda: _is_taken_up(run), ASK_AGAIN_SECONDS)


def _is_taken_up(run: Run) -> bool:
    record = run.store.peek() or run.record
    return not record.queued or record.owner != run.record.owner


def _take_back(parts: Parts, run: Run) -> Entry | None:
    entry = enter(parts, run.store, Role.RUNNER, run.request, last_seen=run.record)
    if not entry.run:  # A runner has come after all.
        return None
    hint = f"look in: journalctl -u {runner_unit(run.store.phase)}"
    error = AgentError("detach_failed", "the detached run did not start", hint)
    entry.run.amend(refusal=reason_of(error))
    return entry
