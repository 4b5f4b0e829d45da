"""The commands that start a runner or a guard. The run is stored, and its guard armed, before any slow import."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

from agent.errors import AgentError, explain
from agent.host import systemd
from agent.host.machine import Machine
from agent.promise import bounds
from agent.promise.phases import CFN_INIT, LAUNCH, RERUN
from agent.promise.record import PENDING, RUNNING, Record
from agent.promise.second_run import Meeting
from agent.promise.standing import BEGIN, DELIVER, LEAVE, WAIT, Role, Standing
from agent.run.entry import Entry, enter, would_retell
from agent.run.parts import Parts
from agent.run.second_run import SecondRun
from agent.state.cfn_signals import EARLIER_SIGNALS
from agent.state.earlier_runs import PHASES_BEFORE, read_earlier_runs
from agent.state.exported import leave_for_runner
from agent.state.look import look
from agent.state.reasons import reason_of
from agent.state.request import Init, Request
from agent.state.run import CLOUD_INIT_HISTORY, Run, awaits_cloud_init
from agent.state.store import Store

RETRY_SECONDS = 0.1
UNIT_SECONDS = 10
DETACH_SECONDS = 30


class Outcome(NamedTuple):
    record: Record
    repeated: bool = False  # the verdict is from an earlier run
    detached: bool = False


def run(parts: Parts, request: Request, phase: str = LAUNCH, *, detach: bool = False) -> Outcome:
    """`run`. The launch happens once; `--again` is run anew."""
    machine, store = parts.machine, parts.store(phase)
    if phase == RERUN and not request.source and (first := parts.store(LAUNCH).request()):
        init = (request.init or Init()).over(first.init) if first.init else request.init
        request = request._replace(source="" if init else first.source, vars={**first.vars, **request.vars}, init=init)
    not_a_launch = machine.why_not_a_launch()
    with contextlib.suppress(OSError):  # the lock will fail too, and that is signalled
        machine.repair()
    try:
        parts.drop_foreign_state()
    except OSError as error:  # it is another instance's, and we are stuck with it
        request = request._replace(refusal=reason_of(explain(error, "state_unwritable")))
        entry = _enter_or_follow(parts, store, Role.STARTER, request, detach, not_a_launch)
    else:
        role = Role.USERDATA if phase == LAUNCH else Role.STARTER
        entry = _enter_or_follow(parts, store, role, request, detach, not_a_launch)
    if not entry.run:
        assert entry.record
        return Outcome(entry.record, repeated=entry.record.state != RUNNING or entry.action is WAIT)
    _arm_guard(entry.run)
    if detach and entry.action is BEGIN and not request.refusal:
        return _detach(parts, entry.run)
    return Outcome(_carry_out(parts, entry), repeated=entry.action is DELIVER)


def run_beside(parts: Parts, request: Request) -> Record:
    """A call of cfn-init. It waits for no other run, as any of them may be waiting for it."""
    parts.machine.repair()
    for phase in CFN_INIT:
        entry = enter(parts, parts.store(phase), Role.STARTER, request, not_a_launch="it is cfn-init")
        if entry.run:
            for later in CFN_INIT[CFN_INIT.index(phase) + 1 :]:
                _forget(parts, later)
            _arm_guard(entry.run)
            return _carry_out(parts, entry)
    hint = "look for a command that calls cfn-init with its own config set"
    raise AgentError("busy", f"{len(CFN_INIT)} calls of cfn-init are running already", hint)


def run_queued(parts: Parts, phase: str) -> Record | None:
    """`_run`: take up a run that another process stored, or that a reboot interrupted."""
    parts.machine.repair()
    store, patience = parts.store(phase), parts.machine.deadline(bounds.CALL)
    while (entry := enter(parts, store, Role.RUNNER, Request())).action is WAIT and not patience.stopped():
        patience.sleep(RETRY_SECONDS)
    if not entry.run:
        return entry.record
    _arm_guard(entry.run)
    return _carry_out(parts, entry)


def guard(parts: Parts, phase: str) -> None:
    """`_guard`."""
    systemd.notify("READY=1")
    if parts.machine.guard(phase).become():
        from agent.run.guard import Guard

        systemd.show_status("waiting for the runner")
        Guard(parts, phase).keep_watch()


def _enter_or_follow(
    parts: Parts, store: Store, role: Role, request: Request, detach: bool, not_a_launch: str
) -> Entry:
    """While another process has the launch in hand, wait for it as long as it would have made us wait."""
    machine, guard, patience = parts.machine, parts.machine.guard(store.phase), None
    second = SecondRun(machine, store, request)
    while True:
        seen = store.peek() if role is Role.USERDATA else None
        if (meeting := second.meet(seen)) is Meeting.NOTHING:
            _resume_early(machine, store)
            return Entry(WAIT, seen)
        detach = detach and meeting is not Meeting.FAIL  # it stays for that verdict
        role_now = Role.RELIEF if meeting is Meeting.RELIEVE else role
        notes = _notes_of(store) if meeting is Meeting.RELIEVE else {}
        request_now = second.request
        if store.phase == RERUN:
            request_now = request_now._replace(earlier=read_earlier_runs(map(parts.store, PHASES_BEFORE)))
        entry = enter(parts, store, role_now, request_now, not_a_launch=not_a_launch)
        if entry.run and entry.action is BEGIN:
            for name, note in notes.items():
                entry.run.save_private(name, note)
            second.finish()
        if entry.run or entry.action is LEAVE:
            return entry
        if seen and meeting is Meeting.FOLLOW and (record := entry.record):
            if record.state != RUNNING:
                patience = patience or machine.deadline(bounds.PATIENCE)
            is_pending = record.state == RUNNING or any(signal.state == PENDING for signal in record.signals)
            if would_retell(record, request):
                if record.owner == guard.lock.holder():
                    guard.stop()  # it has only retries left, and those become ours
            elif not is_pending or detach or request.refusal or (patience and patience.stopped()):
                return entry
        machine.deadline().sleep(RETRY_SECONDS)


def _notes_of(store: Store) -> dict[str, object]:
    """What a launch has learnt of earlier boots still holds for the one that takes its place."""
    notes = {name: store.private(name) for name in (CLOUD_INIT_HISTORY, EARLIER_SIGNALS)}
    return {name: note for name, note in notes.items() if note is not None}


def _resume_early(machine: Machine, store: Store) -> None:
    """The boot unit comes only after cloud-init's first stages, which may hang. A config's steps do wait for it."""
    found, record = look(machine, store)
    is_awaiting = record and awaits_cloud_init(store, record, store.request() or Request())
    if found is Standing.SUSPENDED and is_awaiting and machine.has_units():
        machine.start_unit(_unit(store))


def _unit(store: Store) -> str:
    return f"bootstrap-agent-run@{store.phase}.service"


def _arm_guard(run: Run) -> None:
    run.store.hold()
    try:
        with contextlib.suppress(OSError):
            run.machine.install_units()
    except AgentError as error:
        # The run can do without the units, as its guard then becomes a detached process.
        run.warn(f"the agent's units were not installed: {error.message}; {error.hint}")
    run.machine.guard(run.record.phase).ensure()


def _carry_out(parts: Parts, entry: Entry) -> Record:
    from agent.run.runner import carry_out

    assert entry.run
    return carry_out(parts, entry.run, entry.proof)


def _forget(parts: Parts, phase: str) -> None:
    """Unless it is running, or has a guard that would settle it from memory."""
    store, lock = parts.store(phase), parts.machine.lock(phase)
    if store.directory.exists() and not parts.machine.guard(phase).lock.holder() and lock.acquire():
        store.erase()
        lock.release()


def _detach(parts: Parts, run: Run) -> Outcome:
    """Give a new run to a process of its own. If none takes it up, it fails here."""
    machine, store = run.machine, run.store
    try:
        parts.save_local_config(run)
    except AgentError as error:
        run.amend(refusal=reason_of(error))
        return Outcome(_carry_out(parts, Entry(BEGIN, None, run)))
    leave_for_runner(run)
    run.hand_over()

    def is_taken() -> bool:
        record = store.peek() or run.record
        return not record.queued or record.owner != run.record.owner

    # Asked again, as the unit of a runner that stepped aside may not have ended yet. Its job may also be stuck.
    unit, patience = _unit(store), machine.deadline(UNIT_SECONDS if machine.has_units() else 0)
    while not (is_taken() or patience.stopped()):
        if machine.start_unit(unit, UNIT_SECONDS):  # it was refused
            break
        machine.clock.wait(is_taken, 1)
    if not is_taken():
        with contextlib.suppress(OSError):
            machine.start("_run", store.phase)
    if not machine.clock.wait(is_taken, DETACH_SECONDS):
        entry = enter(parts, store, Role.RUNNER, run.request, run.record)
        if entry.run:
            problem = AgentError("detach_failed", "the detached run did not start", f"look in: journalctl -u {unit}")
            entry.run.amend(refusal=reason_of(problem))
            return Outcome(_carry_out(parts, entry))
    return Outcome(run.record, detached=True)
