"""The one way in. Whoever wants a run reads its standing, and does what the table says for its role."""

from __future__ import annotations

import signal
from typing import Any, NamedTuple, Protocol

from agent.errors import explain
from agent.host.build import this_build
from agent.host.locks import Lock
from agent.host.machine import Machine
from agent.promise import bounds
from agent.promise.delivery import never_told
from agent.promise.phases import LAUNCH, PHASES
from agent.promise.record import Reason, Record
from agent.promise.standing import BEGIN, DELIVER, FAIL, KILL, TAKE_UP, WAIT, Action, Role, Standing, action
from agent.promise.verdict import RUNNER_DIED, RUNNER_FROZE, Proof
from agent.redaction import public_url
from agent.state.image_flags import with_image_flags
from agent.state.reasons import reason_of
from agent.state.request import Listening, Request
from agent.state.run import Run
from agent.state.standing import read_standing
from agent.state.store import Store, Unreadable

_ACTIONS_UNDER_LOCK = (BEGIN, TAKE_UP, FAIL, DELIVER)
_OUTDATED = Reason(
    "state_unreadable",
    "the run went on after a step had mounted a disk over the agent's state, and that disk is not mounted now",
    "mount it again, or replace the instance",
)


class Stores(Protocol):
    """What the way in needs of `Parts`."""

    machine: Machine

    def store(self, phase: str) -> Store: ...


class NewRun(NamedTuple):
    """What the caller knows of a run that it may begin. Each field goes into the record's field of that name."""

    not_a_launch: str = ""
    number: int | None = None  # By default, one more than that of the last stored run.
    started_at: float | None = None  # By default, now.
    instance_id: str = ""
    target: str = ""
    termination: dict[str, Any] | None = None
    boots: int = 1
    queued: bool = False  # The caller only stores the run, and another process will take it up.


class Entry(NamedTuple):
    action: Action
    record: Record | None  # As it was found.
    run: Run | None = None  # The run, with its lock, if it is now the caller's.
    proof: Proof | None = None  # All that will be known of a run that was lost.


_PLAIN_RUN = NewRun()


def enter(
    parts: Stores,
    store: Store,
    role: Role,
    request: Request,
    *,
    last_seen: Record | None = None,
    new_run: NewRun = _PLAIN_RUN,
) -> Entry:
    """Try once to get the run of the store's phase.

    `request` and `new_run` describe a run that is begun. `request` also stands in for a stored request that is lost,
    and `last_seen` for a record that is.
    """
    entry = _choose(parts, store, role, request, last_seen)
    if entry.action in _ACTIONS_UNDER_LOCK:
        lock = parts.machine.lock(store.phase)
        try:
            is_held_by_another = not lock.acquire()
        except OSError as error:
            if role not in (Role.USERDATA, Role.REPLACEMENT):  # The others try again.
                raise
            # The userdata will not come again, so its run goes on with no lock, and fails.
            is_held_by_another = False
            request = _refused_for(error, request)
        if is_held_by_another:
            return Entry(WAIT, entry.record)

        try:
            entry = _choose(parts, store, role, request, last_seen)  # Again, now that no one else can act.
            if entry.action is BEGIN:
                run = _begin(parts, store, lock, request, new_run)
                return Entry(BEGIN, entry.record, run)
            if entry.action in _ACTIONS_UNDER_LOCK:
                return _open_stored(parts, store, lock, role, request, entry)
        except BaseException:
            lock.release()
            raise
        lock.release()

    if entry.action is KILL and entry.record:
        has_died = _kill_owner(parts.machine, store, role, entry.record)
        if has_died:  # The next try comes at once, or another process may take the run over.
            return enter(parts, store, role, request, last_seen=last_seen, new_run=new_run)
    return entry


def would_reopen_signals(record: Record, request: Request) -> bool:
    """A second `run` tries afresh the listeners that were given up on; and, with new flags, those not found."""
    if request.refusal or request.flags.report_only:
        return False
    untold = [stored for stored in record.signals if never_told(stored)]
    has_flags = request.flags != Listening()
    if has_flags:
        return bool(untold)
    return any(not stored.open for stored in untold)


def _choose(parts: Stores, store: Store, role: Role, request: Request, last_seen: Record | None) -> Entry:
    standing, record = read_standing(parts.machine, store, last_seen)
    repeats_closed_run = role is Role.USERDATA and standing is Standing.CLOSED
    if repeats_closed_run and record and would_reopen_signals(record, request):
        standing = Standing.OWING
    return Entry(action(role, standing, record), record)


def _refused_for(error: OSError, request: Request) -> Request:
    if request.refusal:
        return request
    return request._replace(refusal=reason_of(explain(error, "state_unwritable")))


def _kill_owner(machine: Machine, store: Store, role: Role, record: Record) -> bool:
    """Tell whether it has died."""
    if role is Role.STARTER:  # Otherwise the guard would take the last run over.
        machine.guard(store.phase).stop()
    machine.signal(record.owner, signal.SIGKILL)
    return machine.clock.wait(lambda: not machine.is_alive(record.owner), bounds.CALL)


def _begin(parts: Stores, store: Store, lock: Lock, request: Request, new_run: NewRun) -> Run:
    if store.phase == LAUNCH:
        request = with_image_flags(request, parts.machine.layout)
    record = _new_record(parts, store, request, new_run)
    run = Run(parts.machine, store, lock, record, request)
    run.begin()
    return run


def _open_stored(parts: Stores, store: Store, lock: Lock, role: Role, request: Request, entry: Entry) -> Entry:
    """Take a stored run, to go on with its steps, to deliver its verdict, or to fail it."""
    stored_request = store.request()
    record = entry.record
    # The caller's request stands in for one that is lost, and must not turn a report into a removal.
    was_report_only = record.report_only if record else store.is_report_only()
    if was_report_only:
        request = request.as_report()

    if record is None:
        run = _replace_damaged(parts, store, lock, stored_request or request)
        return entry._replace(run=run, proof=Proof())

    if stored_request:
        run = Run(parts.machine, store, lock, record, stored_request)
    else:
        damage = Reason("state_unreadable", f"the saved request in {store.directory} is damaged")
        run = Run(parts.machine, store, lock, record, request._replace(refusal=damage))
        run.amend()  # This stores the request, as the watcher has no memory of it to go by.

    proof = None
    if entry.action is TAKE_UP:
        proof = _take_up(run)
    elif entry.action is FAIL:
        proof = _prove_lost(run)
    elif role is Role.USERDATA and would_reopen_signals(record, request):
        run.reopen_signals(request.flags, dict(request.environment))
    else:
        run.take_over()
    return entry._replace(run=run, proof=proof)


def _take_up(run: Run) -> Proof | None:
    """Become the run's runner. There is a proof only if its steps must not go on."""
    if run.store.is_outdated(run.record):  # Its verdict may have been sent long ago.
        run.decide(Proof(error=_OUTDATED), silent=True)
        return Proof()
    run.take_up()
    return None


def _prove_lost(run: Run) -> Proof:
    """End the commands of a run that has lost its runner, and gather what is known of it."""
    store = run.store
    record = run.record
    run.machine.kill_commands(store.commands)

    was_frozen = run.clock.now() > record.kill_at and not record.queued
    stopped = RUNNER_FROZE if was_frozen else RUNNER_DIED
    proof = Proof(steps=store.known_steps(record), stopped=stopped)

    # The run may have succeeded after the guard last read its record, and that file have been damaged since.
    # AWS may then have heard SUCCESS, and must not hear the opposite.
    # A record that was read before IMDS had answered names no instance.
    succeeded_on = store.succeeded_on()
    if succeeded_on is not None and record.instance_id in (succeeded_on, ""):
        run.record = record._replace(instance_id=succeeded_on)
        damage = reason_of(Unreadable(store.directory))
        run.decide(proof._replace(error=damage), silent=True)
    return proof


def _replace_damaged(parts: Stores, store: Store, lock: Lock, request: Request) -> Run:
    """Set the state aside, and store a failure in its place: the steps may have run."""
    succeeded_on = store.succeeded_on()
    request = request._replace(refusal=reason_of(Unreadable(store.directory / "record.json")))
    new_run = NewRun(not_a_launch="its earlier state could not be read", instance_id=succeeded_on or "")
    if store.phase == LAUNCH:
        new_run = new_run._replace(number=1)  # The launch still comes before whatever has run since.
    record = _new_record(parts, store, request, new_run)
    run = Run(parts.machine, store, lock, record, request)

    parts.machine.kill_commands(store.commands)
    store.set_aside()
    run.amend()
    # After a success, AWS may have heard SUCCESS, and must not hear the opposite.
    run.decide(Proof(), silent=succeeded_on is not None)
    return run


def _new_record(parts: Stores, store: Store, request: Request, new_run: NewRun) -> Record:
    machine = parts.machine
    now = machine.clock.now()
    if new_run.queued:
        kill_at = now + bounds.QUEUE
    else:
        kill_at = now + (request.deadline or bounds.DEFAULT_DEADLINE) + bounds.GRACE

    config = _config_name(machine, request)
    next_number = _last_number(parts) + 1
    return Record(
        phase=store.phase,
        number=new_run.number or next_number,
        boot=machine.boot_id(),
        owner=machine.me(),
        started_at=machine.wall_time() if new_run.started_at is None else new_run.started_at,
        uptime=machine.uptime(),
        origin=now,
        kill_at=kill_at,
        not_a_launch=new_run.not_a_launch,
        firmware_id=machine.firmware_id,
        instance_id=new_run.instance_id,
        config=config,
        queued=new_run.queued,
        handed_over=new_run.queued,
        boots=new_run.boots,
        target=new_run.target,
        termination=new_run.termination,
        report_only=request.flags.report_only,
        agent_version=this_build(),
    )


def _config_name(machine: Machine, request: Request) -> str:
    """How `status` names the run's config. A run that awaits cloud-init may have none."""
    source = request.config_source(machine.layout)
    needs_no_config = request.after_cloud_init and not request.call.config
    if needs_no_config and not machine.layout.default_config.exists():
        return ""
    if source == "-":
        return "<stdin>"
    return public_url(source)


def _last_number(parts: Stores) -> int:
    number = 0
    for phase in PHASES:
        record = parts.store(phase).peek()
        if record:
            number = max(number, record.number)
    return number
