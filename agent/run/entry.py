"""The one way in. Whoever wants a run looks at its standing, and does what the table says for its role."""

from __future__ import annotations

import signal
from typing import Any, NamedTuple

from agent.errors import explain
from agent.host.locks import Lock
from agent.promise import bounds
from agent.promise.delivery import never_told
from agent.promise.phases import LAUNCH, PHASES
from agent.promise.record import Reason, Record
from agent.promise.standing import BEGIN, DELIVER, FAIL, KILL, TAKE_UP, WAIT, Action, Role, Standing, action
from agent.promise.verdict import RUNNER_DIED, RUNNER_FROZE, Proof
from agent.redaction import public_url
from agent.run.parts import Parts
from agent.state.image_flags import with_image_flags
from agent.state.look import look
from agent.state.reasons import reason_of
from agent.state.request import Listening, Request
from agent.state.run import Run
from agent.state.store import Store, Unreadable

_OUTDATED = Reason(
    "state_unreadable",
    "the run went on after a step had mounted a disk over the agent's state, and that disk is not mounted now",
    "mount it again, or replace the instance",
)


class Entry(NamedTuple):
    action: Action
    record: Record | None  # as it was found
    run: Run | None = None  # ours, with its lock, unless the action is to wait or to leave
    proof: Proof | None = None  # all that will be known of a run that was lost


def enter(
    parts: Parts, store: Store, role: Role, request: Request, last_seen: Record | None = None, **known: Any
) -> Entry:
    """One try. `request` and `known` are for a new run; or `request` stands in for a stored one that is lost."""
    machine = parts.machine
    lock = machine.lock(store.phase)
    act, record = _choose(parts, store, role, request, last_seen)
    if act in (BEGIN, TAKE_UP, FAIL, DELIVER):
        try:
            if not lock.acquire():
                return Entry(WAIT, record)
        except OSError as error:
            if role not in (Role.USERDATA, Role.RELIEF):  # the others try again
                raise
            request = request._replace(refusal=request.refusal or reason_of(explain(error, "state_unwritable")))
        try:
            act, record = _choose(parts, store, role, request, last_seen)  # again, now that no one else can act
            if act is BEGIN:
                return Entry(act, record, _begin(parts, store, lock, request, **known))
            if act in (TAKE_UP, FAIL, DELIVER):
                return _open(parts, store, lock, Entry(act, record), request, is_retold=role is Role.USERDATA)
        except BaseException:
            lock.release()
            raise
        lock.release()
    if act is KILL and record:
        if role is Role.STARTER:  # or the guard would take the last run over
            machine.guard(store.phase).stop()
        machine.signal(record.owner, signal.SIGKILL)
        owner = record.owner
        if machine.clock.wait(lambda: not machine.is_alive(owner), bounds.CALL):  # at once, or another may take over
            return enter(parts, store, role, request, last_seen, **known)
    return Entry(act, record)


def would_retell(record: Record, request: Request) -> bool:
    """A second `run` tries afresh those who were given up on; and, with new flags, those who were not found."""
    has_flags = request.flags != Listening()
    return not request.refusal and any(never_told(one) and (has_flags or not one.open) for one in record.signals)


def _choose(
    parts: Parts, store: Store, role: Role, request: Request, last_seen: Record | None
) -> tuple[Action, Record | None]:
    found, record = look(parts.machine, store, last_seen)
    if role is Role.USERDATA and found is Standing.CLOSED and record and would_retell(record, request):
        found = Standing.OWING
    return action(role, found, record), record


def _begin(parts: Parts, store: Store, lock: Lock, request: Request, **known: Any) -> Run:
    if store.phase == LAUNCH:
        request = with_image_flags(request, parts.machine.layout)
    run = _new(parts, store, lock, request, **known)
    run.begin()
    return run


def _open(parts: Parts, store: Store, lock: Lock, found: Entry, request: Request, is_retold: bool) -> Entry:
    machine, record = parts.machine, found.record
    stored = store.request()
    if not record:
        return found._replace(run=_after_damage(parts, store, lock, stored or request), proof=Proof())
    lost = Reason("state_unreadable", f"the saved request in {store.directory} is damaged")
    run = Run(machine, store, lock, record, stored or request._replace(refusal=lost))
    if not stored:  # the watcher has no memory of it to go by
        run.amend()
    if found.action is TAKE_UP and store.is_outdated(record):  # its verdict may have been sent long ago
        run.decide(Proof(error=_OUTDATED), silent=True)
        return found._replace(run=run, proof=Proof())
    if found.action is TAKE_UP:
        run.take_up()
    elif found.action is DELIVER and is_retold and would_retell(record, request):
        run.retell(request.flags, dict(request.environment))
    elif found.action is DELIVER:
        run.take_over()
    else:
        machine.kill_commands(store.commands)
        was_frozen = machine.clock.now() > record.kill_at and not record.queued
        proof = Proof(store.known_steps(record), stopped=RUNNER_FROZE if was_frozen else RUNNER_DIED)
        if store.succeeded_on() == record.instance_id:  # what we found is a guard's memory, and is out of date
            run.decide(proof._replace(error=reason_of(Unreadable(store.directory))), silent=True)
        return found._replace(run=run, proof=proof)
    return found._replace(run=run)


def _after_damage(parts: Parts, store: Store, lock: Lock, request: Request) -> Run:
    """Set the state aside, and store a failure in its place: the steps may have run."""
    succeeded_on = store.succeeded_on()  # if so, AWS may have heard SUCCESS, and must not hear the opposite
    request = request._replace(refusal=reason_of(Unreadable(store.directory / "record.json")))
    known: dict[str, Any] = {"instance_id": succeeded_on or "", "not_a_launch": "its earlier state could not be read"}
    if store.phase == LAUNCH:
        known["number"] = 1  # it still comes before whatever has run since
    run = _new(parts, store, lock, request, **known)
    parts.machine.kill_commands(store.commands)
    store.set_aside()
    run.amend()
    run.decide(Proof(), silent=succeeded_on is not None)
    return run


def _new(parts: Parts, store: Store, lock: Lock, request: Request, **known: Any) -> Run:
    machine, now = parts.machine, parts.machine.clock.now()
    source = request.config_source(machine.layout)
    if request.after_cloud_init and not request.call.config and not machine.layout.default_config.exists():
        source = ""
    record = Record(
        phase=store.phase,
        number=1 + max((last.number for phase in PHASES if (last := parts.store(phase).peek())), default=0),
        boot=machine.boot_id(),
        owner=machine.me(),
        started_at=machine.wall_time(),
        uptime=machine.uptime(),
        origin=now,
        kill_at=now + (request.deadline or bounds.DEFAULT_DEADLINE) + bounds.GRACE,
        not_a_launch="",
        firmware_id=machine.firmware_id,
        config="<stdin>" if source == "-" else public_url(source),
        queued=False,
    )
    record = record._replace(**known)
    if record.queued:
        record = record._replace(kill_at=now + bounds.QUEUE)
    return Run(machine, store, lock, record, request)
