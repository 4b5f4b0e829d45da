"""Keeps a run's safety nets in place, as a step may kill any process or delete any file."""

from __future__ import annotations

import contextlib

from agent.deadline import Deadline
from agent.host.sidecar import Sidecar
from agent.promise import bounds
from agent.promise.record import RUNNING
from agent.run.watcher_start import ensure_watcher
from agent.state.run import Run

ROUND_SECONDS = 1


def supervise(run: Run, guard: Sidecar, lifetime: Deadline) -> None:
    """Return once the run has a verdict and has sent it, or `lifetime` ends."""
    while run.record.owes and not lifetime.stopped():
        lifetime.sleep(ROUND_SECONDS)
        if run.record.owes:
            _restore(run, guard)


def _restore(run: Run, guard: Sidecar) -> None:
    """Put back the agent's directories, the run's lock, the guard and the watcher, whichever is missing."""
    with contextlib.suppress(OSError):
        run.machine.repair()
        run.lock.keep()
    guard.ensure()

    # Just after the verdict, `Runner.finish` may yet learn that no watcher is needed, so none is started here.
    if not _has_fresh_verdict(run):
        ensure_watcher(run.machine, run.record, run.request)


def _has_fresh_verdict(run: Run) -> bool:
    """Whether the verdict was reached no longer ago than one call may take."""
    if run.record.state == RUNNING:
        return False
    decided_at = run.record.seconds
    return run.elapsed() <= decided_at + bounds.CALL
