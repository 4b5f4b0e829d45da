"""The `resume` command, which the boot unit runs. It finishes what a reboot interrupted, and then watches."""

from __future__ import annotations

import signal

from agent.errors import AgentError
from agent.host import systemd
from agent.promise import bounds
from agent.promise.life import Notice, is_marker_outdated
from agent.promise.phases import LAUNCH
from agent.promise.record import PENDING, RUNNING, Record
from agent.promise.standing import Standing
from agent.run.parts import Parts
from agent.state.markers import clear_markers
from agent.state.request import Request, restore_environment
from agent.state.standing import read_standing
from agent.state.store import Store
from agent.watch.image import fail_if_never_run
from agent.watch.watcher import Watcher

READY_SECONDS = 10
ASK_AGAIN_SECONDS = 5


def resume(parts: Parts) -> Record | None:
    """Return the launch's record, once there is nothing left to watch."""
    machine = parts.machine
    launch = parts.store(LAUNCH)
    not_a_launch = machine.why_not_a_launch()

    machine.repair()
    restore_environment(launch.request() or Request())
    _get_ready(parts)

    is_only_watcher = machine.watcher().become()
    if is_only_watcher and _is_absent(parts, launch):
        fail_if_never_run(parts, not_a_launch)
    if _is_absent(parts, launch):
        return None

    parts.set_up(launch.request() or Request(), process="watcher")
    parts.publish()  # A power cut may have come between the write of a record and that of status.json.

    _watch(parts, launch, Watcher(parts, stays=is_only_watcher))
    return launch.peek()


def _watch(parts: Parts, launch: Store, watcher: Watcher) -> None:
    machine = parts.machine

    # These two need only cut a nap short. SIGCHLD says that a runner has ended, and SIGHUP asks for a round now.
    machine.on_signal(signal.SIGCHLD, lambda _: None)
    machine.on_signal(signal.SIGHUP, lambda _: None)
    # A process that was stopped has seen nothing meanwhile.
    machine.on_signal(signal.SIGCONT, lambda _: watcher.note_gap())

    while True:
        watcher.run()
        machine.clock.wait(lambda: not _is_guard_about_to_act(parts, launch), bounds.PATIENCE)

        # The lock is released before the last check. Otherwise the launch could find that it needs a watcher just
        # after that check, and take this process for one as it leaves.
        machine.watcher().lock.release()
        is_needed = watcher.is_newly_needed()
        if not is_needed:
            return


def _is_absent(parts: Parts, launch: Store) -> bool:
    return read_standing(parts.machine, launch).standing is Standing.ABSENT


def _is_guard_about_to_act(parts: Parts, launch: Store) -> bool:
    """Tell whether a verdict, or the first try at a signal, is only moments away."""
    standing, record = read_standing(parts.machine, launch)
    if not record or record.state == RUNNING:
        return standing is Standing.ORPHANED
    return any(signal.state == PENDING and not signal.detail for signal in record.signals)


def _get_ready(parts: Parts) -> None:
    """The unit is ready only after this, so CodeDeploy's agent sees no marker from the image or from a warm pool."""
    is_finished = False

    def be_ready_in_time() -> None:
        """A late IMDS must not hold up the whole boot."""
        was_in_time = parts.machine.clock.wait(lambda: is_finished, READY_SECONDS)
        if not was_in_time:
            systemd.notify("READY=1")

    parts.machine.in_background(be_ready_in_time)
    try:
        _drop_once_imds_answers(parts)
        _clear_outdated_markers(parts)
    finally:
        is_finished = True
        systemd.notify("READY=1")


def _clear_outdated_markers(parts: Parts) -> None:
    machine = parts.machine
    # A watcher that is there already may start a run at any moment, and that run's marker must stay.
    if machine.watcher().lock.holder():
        return

    records = parts.records()
    if LAUNCH in records and is_marker_outdated(records, Notice(machine.boot_id(), machine.wall_time())):
        clear_markers(machine, parts.store(LAUNCH).request() or Request())


def _drop_once_imds_answers(parts: Parts) -> None:
    """This never gives up. Nothing would start `resume` again, and the instance's own state would stay unconfirmed."""
    while True:
        try:
            parts.drop_foreign_state()
            return
        except AgentError as error:
            if error.code != "imds_unreachable":
                raise
        parts.machine.deadline().sleep(ASK_AGAIN_SECONDS)
