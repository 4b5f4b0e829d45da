"""The public status: what `status --json` prints and status.json holds."""

from __future__ import annotations

import json
import time
from typing import Any

from agent.host.identity import boot_id
from agent.host.layout import Layout
from agent.state.record import (
    CFN_INIT,
    FAILED,
    LAUNCH,
    NEVER_RAN,
    PENDING,
    PHASES,
    RERUN,
    RUNNING,
    SKIPPED,
    SUCCEEDED,
    UNDELIVERED,
    Reason,
    Record,
    StepState,
)
from agent.state.store import Store, Unreadable, is_foreign

SCHEMA = 1
View = dict[str, Any]

RUNNER_DIED = Reason(
    "runner_died",
    "the agent's runner was killed before it reached a verdict",
    "look for the out-of-memory killer in dmesg, and for what else stops processes on this host",
)


def status_view(layout: Layout, own: Record | None = None) -> View:
    """`own` is the caller's record, which may be newer than what the disk would take."""
    views = {}
    for phase in PHASES:
        if view := _run_view(Store(layout, phase), own if own and own.phase == phase else None):
            views[phase] = view
    status = {"schema": SCHEMA, **views.pop(LAUNCH, _empty(NEVER_RAN))}
    if RERUN in views:
        status["rerun"] = views.pop(RERUN)
    return {**status, "phases": views}


def exit_code(record: Record) -> int:
    """What `run` exits with."""
    if record.state == SUCCEEDED:
        return 5 if any(signal.state in (PENDING, UNDELIVERED) for signal in record.signals) else 0
    return 3 if record.state == RUNNING else 1


def blame(reason: Reason, steps: list[StepState]) -> Reason:
    """The reason of a run that was cut short, naming the step that was running."""
    return reason._replace(step=next((step.name for step in steps if step.state == RUNNING), None))


def _empty(state: str, reason: Reason | None = None) -> View:
    return {"state": state, "instance_id": None, "reason": _reason(reason), "steps": [], "signals": []}


def _run_view(store: Store, own: Record | None) -> View | None:
    try:
        record = own or store.load()
        orphaned = bool(record and record.state == RUNNING and not record.owner.alive())
        if orphaned:  # it may have stored its verdict and left between those two looks
            record = store.load()
    except Unreadable as error:
        return _empty(FAILED, Reason(error.code, error.message, error.hint))
    if record is None or (not own and is_foreign(record, store.layout)):
        return None
    state, reason, detail = record.state, record.reason, ""
    steps = store.known_steps()
    this_boot = record.boot == boot_id(store.layout)
    if state == RUNNING and not this_boot and record.phase in CFN_INIT:
        state, reason = FAILED, blame(Reason("interrupted", "a reboot ended it", "call cfn-init again"), steps)
    elif state == RUNNING and not this_boot:
        detail = "a reboot interrupted it; `bootstrap-agent resume` goes on with it"
    elif state == RUNNING and orphaned and not record.owner.alive():
        if _system_is_stopping():
            detail = "the system is shutting down; the next boot goes on with it"
        elif not (record.queued and record.handed_over and time.monotonic() < record.kill_at):
            state, reason = FAILED, blame(RUNNER_DIED, steps)
    elapsed = time.monotonic() - record.origin if state == RUNNING and this_boot else record.seconds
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
        **({"cause": record.termination["cause"]} if record.termination else {}),
    }


def _step_view(step: StepState, verdict: str, elapsed: float, progress: str) -> View:
    if step.state == RUNNING:
        step = step._replace(seconds=round(max(0, elapsed - (step.started or 0)), 3), detail=progress)
    if verdict != RUNNING and step.state == RUNNING:
        step = step._replace(state=FAILED, detail="cut short")
    elif verdict != RUNNING and step.state == PENDING:
        step = step._replace(state=SKIPPED, detail="not reached")
    return {**step._asdict(), "reason": _reason(step.reason)}


def _reason(reason: Reason | None) -> View | None:
    return reason._asdict() if reason else None


def _progress(store: Store) -> dict[str, str]:
    try:
        return dict(json.loads(store.progress_path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _system_is_stopping() -> bool:
    from agent.host import systemd

    return systemd.is_stopping()
