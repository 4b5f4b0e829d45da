"""`resume`, which the boot unit runs: finishes what a reboot interrupted, then watches."""

from __future__ import annotations

import signal

from agent.errors import AgentError
from agent.host import systemd
from agent.promise import bounds
from agent.promise.phases import LAUNCH
from agent.promise.record import PENDING, RUNNING, Record
from agent.promise.standing import Standing
from agent.run.parts import Parts
from agent.state.look import look
from agent.state.request import Request, restore_environment
from agent.state.store import Store
from agent.watch.image import fail_if_never_run
from agent.watch.watcher import Watcher

READY_SECONDS = 10
ASK_AGAIN_SECONDS = 5


def resume(parts: Parts) -> Record | None:
    """Returns the launch's record once there is nothing left to watch."""
    machine, launch = parts.machine, parts.store(LAUNCH)
    not_a_launch = machine.why_not_a_launch()
    machine.repair()
    restore_environment(launch.request() or Request())
    _drop_foreign_state(parts)
    is_alone = machine.watcher().become()
    if is_alone and look(machine, launch)[0] is Standing.ABSENT:
        fail_if_never_run(parts, not_a_launch)
    if look(machine, launch)[0] is Standing.ABSENT:
        return None
    parts.set_up(launch.request() or Request(), process="watcher")
    parts.publish()  # a power cut may have come between a record and this copy of it

    watcher = Watcher(parts, stays=is_alone)
    for number in (signal.SIGCHLD, signal.SIGHUP):  # a runner has ended; or someone wants a look now
        machine.on_signal(number, lambda _: None)
    machine.on_signal(signal.SIGCONT, lambda _: watcher.doubt.raise_())
    while True:
        while (pause := watcher.try_look()) is not None:
            machine.nap(pause)
        machine.clock.wait(lambda: not _is_with_guard(parts, launch), bounds.PATIENCE)
        # In this order, or the launch could find that it needs a watcher, and take us for one as we leave.
        machine.watcher().lock.release()
        if not watcher.is_newly_needed():
            return launch.peek()


def _drop_foreign_state(parts: Parts) -> None:
    """The unit is ready only after this, so that CodeDeploy's agent never sees a baked-in marker."""
    finished: list[bool] = []

    def be_ready_in_time() -> None:  # a late IMDS must not hold up the whole boot
        if not parts.machine.clock.wait(lambda: finished, READY_SECONDS):
            systemd.notify("READY=1")

    parts.machine.in_background(be_ready_in_time)
    try:
        while not _try_to_drop_foreign_state(parts):
            parts.machine.deadline().sleep(ASK_AGAIN_SECONDS)
    finally:
        finished.append(True)
        systemd.notify("READY=1")


def _try_to_drop_foreign_state(parts: Parts) -> bool:
    """False while IMDS is down. Nothing would start us again, and the instance's own state would stay in doubt."""
    try:
        parts.drop_foreign_state()
    except AgentError as error:
        if error.code != "imds_unreachable":
            raise
        return False
    return True


def _is_with_guard(parts: Parts, launch: Store) -> bool:
    """Whether a verdict, or the first try at a signal, is only moments away."""
    found, record = look(parts.machine, launch)
    if not record or record.state == RUNNING:
        return found is Standing.ORPHANED
    return any(signal.state == PENDING and not signal.detail for signal in record.signals)
