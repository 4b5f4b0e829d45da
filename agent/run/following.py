"""How the command `run` gets its run, or follows the process that has it."""

from __future__ import annotations

from agent.deadline import Deadline
from agent.host.machine import Machine, runner_unit
from agent.promise import bounds
from agent.promise.phases import RERUN
from agent.promise.record import PENDING, RUNNING, Record
from agent.promise.second_run import SecondRunAction
from agent.promise.standing import BEGIN, LEAVE, WAIT, Role, Standing
from agent.run.entry import Entry, NewRun, enter, would_reopen_signals
from agent.run.parts import Parts
from agent.run.second_run import SecondRun
from agent.state.cfn_signals import EARLIER_SIGNALS
from agent.state.earlier_runs import PHASES_BEFORE, read_earlier_runs
from agent.state.request import Request
from agent.state.run import CLOUD_INIT_HISTORY, awaits_cloud_init
from agent.state.standing import read_standing
from agent.state.store import Store

RETRY_SECONDS = 0.1  # Between two tries to enter.


def enter_or_follow(
    parts: Parts, store: Store, role: Role, request: Request, new_run: NewRun, *, detach: bool
) -> Entry:
    """Get the run. While another process has the launch, wait as long as that process would keep its own caller."""
    machine = parts.machine
    second_run = SecondRun(machine, store, request)
    patience: Deadline | None = None  # With the listeners. It begins when the launch has its verdict.

    while True:
        launch = store.peek() if role is Role.USERDATA else None
        second_action = second_run.choose(launch)
        if second_action is SecondRunAction.RETURN:
            _resume_early(machine, store)
            return Entry(WAIT, launch)
        if second_action is SecondRunAction.FAIL:
            detach = False  # The caller stays for that verdict.

        role_now = Role.REPLACEMENT if second_action is SecondRunAction.REPLACE else role
        entry = _try_to_enter(parts, store, role_now, second_run, new_run)
        if entry.run or entry.action is LEAVE:
            return entry

        record = entry.record
        if launch and record and second_action is SecondRunAction.FOLLOW:
            if record.state != RUNNING and patience is None:
                patience = machine.deadline(bounds.PATIENCE)
            is_out_of_patience = patience is not None and patience.stopped()
            must_return = detach or request.refusal or is_out_of_patience

            if would_reopen_signals(record, request):
                _stop_delivering_guard(machine, record)
            elif must_return or not _is_pending(record):
                return entry

        machine.deadline().sleep(RETRY_SECONDS)


def _try_to_enter(parts: Parts, store: Store, role: Role, second_run: SecondRun, new_run: NewRun) -> Entry:
    # What a launch has learnt of earlier boots still holds for the one that takes its place.
    notes = _notes_on_earlier_boots(store) if role is Role.REPLACEMENT else {}
    request = second_run.request
    if store.phase == RERUN:
        earlier_stores = [parts.store(phase) for phase in PHASES_BEFORE]
        request = request._replace(earlier=read_earlier_runs(earlier_stores))

    entry = enter(parts, store, role, request, new_run=new_run)
    if entry.run and entry.action is BEGIN:
        for name, note in notes.items():
            entry.run.save_private(name, note)
        second_run.release_claim()
    return entry


def _notes_on_earlier_boots(store: Store) -> dict[str, object]:
    notes = {}
    for name in (CLOUD_INIT_HISTORY, EARLIER_SIGNALS):
        note = store.private(name)
        if note is not None:
            notes[name] = note
    return notes


def _is_pending(record: Record) -> bool:
    """Whether the verdict, or some listener's answer to it, is yet to come."""
    return record.state == RUNNING or any(signal.state == PENDING for signal in record.signals)


def _stop_delivering_guard(machine: Machine, record: Record) -> None:
    """A guard that owns the run has only retries left, and those pass to this process."""
    guard = machine.guard(record.phase)
    if record.owner == guard.lock.holder():
        guard.stop()


def _resume_early(machine: Machine, store: Store) -> None:
    """Start the runner of a launch that was awaiting cloud-init when the last boot ended.

    The boot unit would do so only after cloud-init's first stages, which may hang. A config's steps do wait for it.
    """
    standing, record = read_standing(machine, store)
    if record is None:
        return
    is_awaiting = awaits_cloud_init(store, record, store.request() or Request())
    if standing is Standing.SUSPENDED and is_awaiting and machine.has_units():
        machine.start_unit(runner_unit(store.phase))
