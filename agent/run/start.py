"""`run`: get the lock, store the run and arm its guard, before anything slow is even imported."""

from __future__ import annotations

import contextlib
import os
import time
from typing import NamedTuple

from agent.deadline import Deadline
from agent.errors import AgentError, explain
from agent.host import facts, process, systemd
from agent.host.layout import Layout
from agent.host.locks import Lock
from agent.run import background
from agent.run.beginning import begin, begin_after_damage, erase, prepare_runtime, take_over
from agent.run.ownership import drop_foreign_state
from agent.state.ledger import Ledger, stored_request
from agent.state.record import CFN_INIT, LAUNCH, PENDING, RERUN, RUNNING, UNDELIVERED, UNKNOWN, Reason, Record, Signal
from agent.state.request import Init, Listening, Request, agent_environment
from agent.state.store import Store, Unreadable

# How long `run` waits for a listener that does not answer. The guard goes on from there.
PATIENCE_SECONDS = 60


class Outcome(NamedTuple):
    record: Record
    repeated: bool = False  # the verdict is from an earlier run


def run(layout: Layout, request: Request, phase: str = LAUNCH, *, detach: bool = False) -> Outcome:
    """The launch happens once; any other phase is run anew."""
    store, lock = Store(layout, phase), Lock(Store(layout, phase).lock_path)
    process.hide_queries_in_argv()
    request = request._replace(environment=agent_environment(os.environ))
    not_a_launch = facts.why_not_a_launch(layout)
    with contextlib.suppress(OSError):
        prepare_runtime(layout)
    drop_foreign_state(layout)
    try:
        if settled := _acquire_or_follow(store, lock, request, detach):
            return Outcome(settled, repeated=True)
    except OSError as error:  # with nowhere to put even a lock, the failure is still sent
        request = request._replace(refusal=Reason.of(explain(error, "state_unwritable")))
    ledger, is_new = _open(store, request, not_a_launch)
    repeated = ledger.record.state != RUNNING and not is_new
    guard = _arm_guard(ledger)
    if detach and is_new and not ledger.request.refusal:
        if _hand_over(ledger, lock):
            return Outcome(ledger.record)
        if (record := store.peek()) and not record.queued:  # it was slow, but it came
            return Outcome(record)
    from agent.run.runner import carry_on

    return Outcome(carry_on(ledger, guard), repeated)


def run_beside(layout: Layout, request: Request) -> Record:
    """A call of cfn-init. It waits for no other run, as any of them may be waiting for it."""
    prepare_runtime(layout)
    for phase in CFN_INIT:
        store, lock = Store(layout, phase), Lock(Store(layout, phase).lock_path)
        record = store.peek()
        # The guard of a call that has ended holds the lock for a moment.
        if lock.acquire(0 if record and record.state == RUNNING and record.owner.alive() else 3):
            break
    else:
        hint = "look for a command that calls cfn-init with its own config set"
        raise AgentError("busy", f"{len(CFN_INIT)} calls of cfn-init are running already", hint)
    for later in CFN_INIT[CFN_INIT.index(phase) + 1 :]:
        _forget(Store(layout, later))
    ledger = begin(store, request._replace(environment=agent_environment(os.environ)), not_a_launch="it is cfn-init")
    guard = _arm_guard(ledger)
    from agent.run.runner import carry_on

    return carry_on(ledger, guard)


def _forget(store: Store) -> None:
    """Unless it is running, or has a guard that would take the loss for damage."""
    lock, guard = Lock(store.lock_path), background.guard_of(store.layout, store.phase)
    if store.directory.exists() and not guard.lock.holder() and lock.acquire():
        erase(store)
        lock.release()


def _arm_guard(ledger: Ledger) -> background.Companion:
    if systemd.manages(ledger.layout):
        with contextlib.suppress(OSError):
            systemd.install_units(replace=False)
    guard = background.guard_of(ledger.layout, ledger.record.phase)
    if ledger.record.owes:
        guard.ensure()
    return guard


def run_queued(layout: Layout, phase: str) -> Record | None:
    """Take up a run that another process stored, or that a reboot interrupted."""
    store, lock = Store(layout, phase), Lock(Store(layout, phase).lock_path)
    prepare_runtime(layout)
    if not lock.acquire(5):
        return store.peek()
    try:
        record = store.load()
        if not record or not record.owes:
            return record
        ledger = take_over(store, record)
    except Unreadable as damage:
        ledger = begin_after_damage(store, damage, Request(), "its earlier state could not be read")
    guard = background.guard_of(layout, phase)
    guard.ensure()
    from agent.run.runner import carry_on

    return carry_on(ledger, guard)


def _acquire_or_follow(store: Store, lock: Lock, request: Request, detach: bool) -> Record | None:
    """Take the lock; or, if another process has the launch in hand, wait for it and return its record."""
    patience: Deadline | None = None
    while not lock.acquire():
        record = store.peek()
        guard = background.guard_of(store.layout, store.phase)
        superseded = record and record.state != RUNNING and (store.phase != LAUNCH or _would_retell(record, request))
        if superseded and lock.holder() == guard.lock.holder():
            guard.stop()  # it has only retries left, and those become ours
        if record and store.phase == LAUNCH and not _would_retell(record, request):
            if record.state != RUNNING:
                patience = patience or Deadline(PATIENCE_SECONDS)
            waiting = record.state == RUNNING or any(signal.state == PENDING for signal in record.signals)
            if not waiting or detach or request.refusal or (patience and patience.stopped()):
                return record
        time.sleep(0.1)
    return None


def _open(store: Store, request: Request, not_a_launch: str) -> tuple[Ledger, bool]:
    """The run's ledger, and whether the run is a new one."""
    try:
        record = store.load() if store.phase == LAUNCH else None
    except Unreadable as damage:
        return begin_after_damage(store, damage, request, not_a_launch), True
    if not record:
        if store.phase == RERUN and (first := stored_request(Store(store.layout, LAUNCH))) and not request.source:
            init = (request.init or Init()).over(first.init) if first.init else request.init
            request = request._replace(
                source="" if init else first.source, vars={**first.vars, **request.vars}, init=init
            )
        return begin(store, request, not_a_launch=not_a_launch), True
    ledger = take_over(store, record)
    if _would_retell(record, request):
        flags = ledger.request.flags.under(request.flags)
        ledger.update_request(flags=flags, environment={**ledger.request.environment, **request.environment})
        signals = tuple(Signal(s.target) if _is_owed(s) else s for s in record.signals)
        ledger.update(signals=signals, delivery_boot="")
    return ledger, False


def _would_retell(record: Record, request: Request) -> bool:
    """A second `run` tries afresh those who were never told: the permission or the flags may now be there."""
    new_flags = request.flags != Listening()
    return not request.refusal and any(_is_owed(s) and (new_flags or not s.open) for s in record.signals)


def _is_owed(signal: Signal) -> bool:
    # Never the removal: by now someone may be using the instance.
    return signal.state in (UNDELIVERED, UNKNOWN) and signal.target != "health"


def _hand_over(ledger: Ledger, lock: Lock) -> bool:
    """Give a queued run to a process of its own. On failure the lock is ours again."""
    from agent.engine.preparation import save_local_config

    phase = ledger.record.phase
    try:
        save_local_config(ledger)
    except AgentError as error:
        ledger.update_request(refusal=Reason.of(error))
        return False
    ledger.update(handed_over=True)
    lock.release()
    unit = f"bootstrap-agent-run@{phase}.service"
    if not (systemd.manages(ledger.layout) and systemd.systemctl("start", "--no-block", unit).status == 0):
        background.start_runner(phase, share_output=False)
    patience = Deadline(30)
    while not patience.stopped():
        if (record := ledger.store.peek()) and not record.queued:
            return True
        time.sleep(0.02)
    if not lock.acquire():
        return True
    problem = AgentError("detach_failed", "the detached run did not start", f"look in: journalctl -u {unit}")
    ledger.update_request(refusal=Reason.of(problem))
    return False
