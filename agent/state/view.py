"""The public status: what `status --json` prints and status.json holds."""

from __future__ import annotations

import json
import time
from typing import Any

from agent.host.machine import Machine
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
    StepState,
)
from agent.promise.standing import Standing
from agent.promise.verdict import RUNNER_DIED, Proof, blame, verdict
from agent.state.formats import encoded
from agent.state.look import look
from agent.state.store import Store, Unreadable

SCHEMA = 1
View = dict[str, Any]

_DETAILS = {
    Standing.SUSPENDED: "a reboot interrupted it; `bootstrap-agent resume` goes on with it",
    Standing.STOPPING: "the system is shutting down; the next boot goes on with it",
}
_UNCONFIRMED = "a run is stored, but IMDS has not yet said whether it is this instance's"


def status_view(machine: Machine, own: Record | None = None) -> View:
    """`own` is the caller's record, which may be newer than what the disk would take."""
    if machine.layout.unconfirmed.exists():
        return {"schema": SCHEMA, **_empty(NEVER_RAN), "detail": _UNCONFIRMED, "phases": {}}
    views = {}
    for phase in PHASES:
        if view := _run_view(machine, Store(machine.layout, phase), own if own and own.phase == phase else None):
            views[phase] = view
    status = {"schema": SCHEMA, **views.pop(LAUNCH, _empty(NEVER_RAN))}
    if RERUN in views:
        status["rerun"] = views.pop(RERUN)
    return {**status, "phases": views}


def publish(machine: Machine, own: Record | None = None) -> None:
    """Bring status.json up to date. It is a copy for other tools: `status` reads the records themselves."""
    import contextlib

    from agent.host.durable import write_file

    lock, path = machine.lock("status"), machine.layout.status
    with contextlib.suppress(OSError):
        if lock.acquire(1):
            try:
                text = encoded(status_view(machine, own), indent=1)
                if not (path.exists() and path.read_bytes() == text):
                    write_file(path, text)
            finally:
                lock.release()


def exit_code(record: Record) -> int:
    """What `run` exits with."""
    if record.state == SUCCEEDED:
        return 5 if any(signal.state in (PENDING, UNDELIVERED) for signal in record.signals) else 0
    return 3 if record.state == RUNNING else 1


def _empty(state: str, reason: Reason | None = None) -> View:
    return {"state": state, "instance_id": None, "reason": _reason(reason), "steps": [], "signals": []}


def _run_view(machine: Machine, store: Store, own: Record | None) -> View | None:
    found, record = (Standing.RUNNING, own) if own else look(machine, store)
    if found is Standing.DAMAGED:
        error = Unreadable(store.directory / "record.json")
        return _empty(FAILED, Reason(error.code, error.message, error.hint))
    if record is None or found is Standing.FOREIGN:
        return None
    state, reason, detail, steps = record.state, record.reason, _DETAILS.get(found, ""), store.known_steps(record)
    if found is Standing.ORPHANED:
        state, reason = FAILED, verdict(record.phase, Proof(steps, stopped=RUNNER_DIED))
    elif found is Standing.SUSPENDED and record.phase in CFN_INIT:
        state, reason, detail = (
            FAILED,
            blame(Reason("interrupted", "a reboot ended it", "call cfn-init again"), steps),
            "",
        )
    is_live = state == RUNNING and found is not Standing.SUSPENDED
    elapsed = machine.clock.now() - record.origin if is_live else record.seconds
    progress = _progress(store) if state == RUNNING else {}
    return {
        **_empty(state, reason),
        "instance_id": record.instance_id or None,
        "steps": [_step_view(step, state, elapsed, progress.get(step.name, "")) for step in steps],
        "signals": [
            {"target": signal.target, "state": signal.state, "detail": signal.detail, "at": signal.at}
            for signal in record.signals
            if signal.target != "console"  # a courtesy, not a listener
        ],
        "detail": detail,
        "config": record.config,
        "fingerprint": record.fingerprint or None,
        "started_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(record.started_at)),
        "seconds": round(elapsed, 3),
        "boots": record.boots,
        "warnings": list(record.warnings),
        "codedeploy": record.has_codedeploy,
        **({"cause": record.termination["cause"]} if record.termination else {}),
    }


def _step_view(step: StepState, run_state: str, elapsed: float, progress: str) -> View:
    if step.state == RUNNING:
        step = step._replace(seconds=round(max(0, elapsed - (step.started or 0)), 3), detail=progress)
    if run_state != RUNNING and step.state == RUNNING:
        step = step._replace(state=FAILED, detail="cut short")
    elif run_state != RUNNING and step.state == PENDING:
        step = step._replace(state=SKIPPED, detail="not reached")
    shown = {key: value for key, value in step._asdict().items() if not key.startswith("item")}
    return {**shown, "reason": _reason(step.reason)}


def _reason(reason: Reason | None) -> View | None:
    return reason._asdict() if reason else None


def _progress(store: Store) -> dict[str, str]:
    try:
        return dict(json.loads(store.progress_path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
