"""The commands that start a runner or a guard. The run is stored, and its guard armed, before any slow import."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

from agent.errors import AgentError, explain
from agent.host import systemd
from agent.promise import bounds
from agent.promise.phases import CFN_INIT, LAUNCH, REGISTER, RERUN
from agent.promise.record import RUNNING, Record
from agent.promise.standing import BEGIN, DELIVER, WAIT, Role
from agent.run.detach import detach_run
from agent.run.entry import Entry, NewRun, enter
from agent.run.following import RETRY_SECONDS, enter_or_follow
from agent.run.parts import Parts
from agent.state.reasons import reason_of
from agent.state.request import Init, Request
from agent.state.run import Run


class Outcome(NamedTuple):
    record: Record
    repeated: bool = False  # The verdict is from an earlier run.
    detached: bool = False


def run(parts: Parts, request: Request, phase: str = LAUNCH, *, detach: bool = False) -> Outcome:
    """The command `run`. The launch happens once; `--again` is run anew."""
    machine = parts.machine
    store = parts.store(phase)
    if phase == RERUN and not request.source:
        request = _with_launch_config(parts, request)
    new_run = NewRun(not_a_launch=machine.why_not_a_launch())
    role = Role.USERDATA if phase == LAUNCH else Role.STARTER

    with contextlib.suppress(OSError):  # The lock will fail too, and that is signalled.
        machine.repair()
    try:
        parts.drop_foreign_state()
    except OSError as error:
        # The state is another instance's, and cannot be removed. A run that fails is begun in its place.
        request = request._replace(refusal=reason_of(explain(error, "state_unwritable")))
        role = Role.STARTER

    entry = enter_or_follow(parts, store, role, request, new_run, detach=detach)
    if not entry.run:
        assert entry.record
        is_repeated = entry.record.state != RUNNING or entry.action is WAIT
        return Outcome(entry.record, repeated=is_repeated)

    _arm_guard(entry.run)
    if detach and entry.action is BEGIN and not request.refusal:
        given_back = detach_run(parts, entry.run)
        if given_back is None:
            return Outcome(entry.run.record, detached=True)
        return Outcome(_carry_out(parts, given_back))

    record = _carry_out(parts, entry)
    return Outcome(record, repeated=entry.action is DELIVER)


def run_beside(parts: Parts, request: Request) -> Record:
    """The command `cfn-init`. It waits for no other run, as any of them may be waiting for it."""
    parts.machine.repair()
    new_run = NewRun(not_a_launch="it is cfn-init")
    for index, phase in enumerate(CFN_INIT):
        entry = enter(parts, parts.store(phase), Role.STARTER, request, new_run=new_run)
        if entry.run:
            for later_phase in CFN_INIT[index + 1 :]:
                _erase_if_idle(parts, later_phase)
            _arm_guard(entry.run)
            return _carry_out(parts, entry)

    hint = "look for a command that calls cfn-init with its own config set"
    raise AgentError("busy", f"{len(CFN_INIT)} calls of cfn-init are running already", hint)


def run_queued(parts: Parts, phase: str) -> Record | None:
    """The command `_run`: take up a run that another process stored, or that a reboot interrupted."""
    parts.machine.repair()
    store = parts.store(phase)
    patience = parts.machine.deadline(bounds.CALL)
    while True:
        entry = enter(parts, store, Role.RUNNER, Request())
        if entry.action is not WAIT or patience.stopped():
            break
        patience.sleep(RETRY_SECONDS)

    if not entry.run:
        return entry.record
    _arm_guard(entry.run)
    return _carry_out(parts, entry)


def guard(parts: Parts, phase: str) -> None:
    """The command `_guard`."""
    systemd.notify("READY=1")
    is_only_guard = parts.machine.guard(phase).become()
    if not is_only_guard:
        return

    # This loads structlog and requests, so it comes after the lock that shows that the guard is there.
    from agent.run.guard import Guard

    systemd.show_status("waiting for the runner")
    Guard(parts, phase).keep_watch()


def _with_launch_config(parts: Parts, request: Request) -> Request:
    """`run --again` with no config of its own takes the launch's, with the launch's vars."""
    launch = parts.store(LAUNCH).request()
    if not launch:
        return request

    init = request.init
    if launch.init:
        init = (request.init or Init()).over(launch.init)
    source = "" if init else launch.source
    return request._replace(source=source, vars={**launch.vars, **request.vars}, init=init)


def _arm_guard(run: Run) -> None:
    run.store.hold()
    try:
        run.machine.install_units()
    except OSError:
        pass  # The run can do without the units, as its guard then becomes a detached process.
    except AgentError as error:
        run.keep_warning(f"the agent's units were not installed: {error.message}; {error.hint}")
    run.machine.guard(run.record.phase).ensure()


def _carry_out(parts: Parts, entry: Entry) -> Record:
    assert entry.run
    # Each of these loads structlog and requests, so it comes after the guard is armed.
    if entry.run.record.phase == REGISTER:
        from agent.run.register import carry_out
    else:
        from agent.run.runner import carry_out

    return carry_out(parts, entry.run, entry.proof)


def _erase_if_idle(parts: Parts, phase: str) -> None:
    """Erase that phase's last run, unless it is running, or has a guard that would settle it from memory."""
    store = parts.store(phase)
    if not store.directory.exists() or parts.machine.guard(phase).lock.holder():
        return
    lock = parts.machine.lock(phase)
    is_idle = lock.acquire()
    if is_idle:
        store.erase()
        lock.release()
