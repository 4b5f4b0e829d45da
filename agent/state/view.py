"""The public status: what `status --json` prints and status.json holds."""

from __future__ import annotations

import contextlib
import json
from typing import Any

from agent.host.durable import write_file
from agent.host.machine import Machine
from agent.promise.health import is_failing
from agent.promise.phases import CFN_INIT, LAUNCH, PHASES, RERUN
from agent.promise.record import (
    FAILED,
    NEVER_RAN,
    PENDING,
    RUNNING,
    SKIPPED,
    SUCCEEDED,
    UNDELIVERED,
    Reason,
    Record,
    Signal,
    StepState,
)
from agent.promise.standing import Standing
from agent.promise.verdict import RUNNER_DIED, Proof, blame, verdict
from agent.state.boot_line import stamp_of
from agent.state.formats import encoded
from agent.state.health import recall_count
from agent.state.standing import read_standing
from agent.state.store import Store, Unreadable, all_records

SCHEMA = 1
NOT_REACHED = "not reached"
View = dict[str, Any]

_EXIT_SUCCEEDED = 0
_EXIT_FAILED = 1
_EXIT_RUNNING = 3
_EXIT_UNDELIVERED = 5

_LOCK_SECONDS = 1
_DETAILS = {
    Standing.SUSPENDED: "a reboot interrupted it; `bootstrap-agent resume` goes on with it",
    Standing.STOPPING: "the system is shutting down; the next boot goes on with it",
}
_UNCONFIRMED = "a run is stored, but IMDS has not yet said whether it is this instance's"
_ENDED_BY_REBOOT = Reason("interrupted", "a reboot ended it", "call cfn-init again")


def status_view(machine: Machine, own: Record | None = None) -> View:
    """`own` is the caller's record, which is newer than the stored one if the disk has refused it."""
    if machine.layout.unconfirmed.exists():
        return {"schema": SCHEMA, **_bare_view(NEVER_RAN), "detail": _UNCONFIRMED, "phases": {}}

    views = {}
    for phase in PHASES:
        view = _phase_view(machine, phase, own)
        if view:
            views[phase] = view

    # The launch is the status itself, and a re-run has a key of its own.
    launch = views.pop(LAUNCH, _bare_view(NEVER_RAN))
    status = {"schema": SCHEMA, **launch}
    if RERUN in views:
        status["rerun"] = views.pop(RERUN)
    status["phases"] = views
    failing_check = _failing_check_view(machine)
    if failing_check:
        status["health_check"] = failing_check
    return status


def publish(machine: Machine, own: Record | None = None) -> None:
    """Bring status.json up to date. It is a copy for other tools: `status` reads the records themselves."""
    lock = machine.lock("status")
    with contextlib.suppress(OSError):
        is_locked = lock.acquire(_LOCK_SECONDS)
        if not is_locked:
            return
        try:
            _write_status(machine, own)
        finally:
            lock.release()


def exit_code(record: Record) -> int:
    """Return what `run` exits with."""
    if record.state == RUNNING:
        return _EXIT_RUNNING
    if record.state != SUCCEEDED:
        return _EXIT_FAILED
    if any(signal.state in (PENDING, UNDELIVERED) for signal in record.signals):
        return _EXIT_UNDELIVERED
    return _EXIT_SUCCEEDED


def _write_status(machine: Machine, own: Record | None) -> None:
    path = machine.layout.status
    content = encoded(status_view(machine, own), indent=1)
    is_current = path.exists() and path.read_bytes() == content
    if not is_current:
        write_file(path, content)


def _phase_view(machine: Machine, phase: str, own: Record | None) -> View | None:
    """Return the view of the phase's latest run, or None if it has had none on this instance."""
    store = Store(machine.layout, phase)
    if own and own.phase == phase:
        return _run_view(machine, store, own, Standing.RUNNING)

    standing, record = read_standing(machine, store)
    if standing is Standing.DAMAGED:
        error = Unreadable(store.directory / "record.json")
        return _bare_view(FAILED, Reason(error.code, error.message, error.hint))
    if record is None or standing is Standing.FOREIGN:
        return None
    return _run_view(machine, store, record, standing)


def _run_view(machine: Machine, store: Store, record: Record, standing: Standing) -> View:
    steps = store.known_steps(record)
    detail = _DETAILS.get(standing, "")

    # A run that nothing will go on with is shown as failed, even before any process has stored that.
    if standing is Standing.ORPHANED:
        reason = verdict(record.phase, Proof(steps, stopped=RUNNER_DIED))
        record = record._replace(state=FAILED, reason=reason)
    elif standing is Standing.SUSPENDED and record.phase in CFN_INIT:
        record = record._replace(state=FAILED, reason=blame(_ENDED_BY_REBOOT, steps))
        detail = ""

    elapsed = record.seconds
    progress = {}
    if record.state == RUNNING:
        if standing is not Standing.SUSPENDED:
            elapsed = machine.clock.now() - record.origin
        progress = _read_progress(store)

    # The console is a courtesy and not a listener, so it is not shown.
    signals = [signal for signal in record.signals if signal.target != "console"]

    view = {
        "state": record.state,
        "instance_id": record.instance_id or None,
        "reason": _reason_view(record.reason),
        "steps": [_step_view(step, record.state, elapsed, progress.get(step.name, "")) for step in steps],
        "signals": [_signal_view(signal) for signal in signals],
        "detail": detail,
        "config": record.config,
        "fingerprint": record.fingerprint or None,
        "started_at": stamp_of(record.started_at),
        "seconds": round(elapsed, 3),
        "boots": record.boots,
        "warnings": list(record.warnings),
        "codedeploy": record.has_codedeploy,
        "agent_version": record.agent_version or None,
        "report_only": record.report_only,
    }
    if record.termination:
        view["cause"] = record.termination["cause"]
    return view


def _failing_check_view(machine: Machine) -> View | None:
    """Return the view of a health check that is failing, and has not been reported."""
    count = recall_count(Store(machine.layout, LAUNCH))
    if not count:
        return None
    records = all_records(machine.layout)
    if LAUNCH not in records or not is_failing(count, records):
        return None
    return {"failures": count.failures, "limit": count.limit, "answer": count.answer}


def _bare_view(state: str, reason: Reason | None = None) -> View:
    """Return the view of a run that has no record to show."""
    return {"state": state, "instance_id": None, "reason": _reason_view(reason), "steps": [], "signals": []}


def _step_view(step: StepState, run_state: str, elapsed: float, progress: str) -> View:
    if step.state == RUNNING:
        seconds = max(0, elapsed - (step.started or 0))
        step = step._replace(seconds=round(seconds, 3), detail=progress or step.detail)

    is_run_over = run_state != RUNNING
    if is_run_over and step.state == RUNNING:
        step = step._replace(state=FAILED, detail="cut short")
    elif is_run_over and step.state == PENDING:
        step = step._replace(state=SKIPPED, detail=NOT_REACHED)

    # The fields that track the items of an `each` are not public.
    view = {key: value for key, value in step._asdict().items() if not key.startswith("item")}
    view["reason"] = _reason_view(step.reason)
    return view


def _signal_view(signal: Signal) -> View:
    return {"target": signal.target, "state": signal.state, "detail": signal.detail, "at": signal.at}


def _reason_view(reason: Reason | None) -> View | None:
    return reason._asdict() if reason else None


def _read_progress(store: Store) -> dict[str, str]:
    try:
        return dict(json.loads(store.progress_path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
