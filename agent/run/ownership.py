"""State belongs to one instance. This tells whose it is, and removes it."""

from __future__ import annotations

import contextlib
import shutil
from pathlib import Path

from agent.errors import AgentError
from agent.host import files
from agent.host.durable import write_file
from agent.host.identity import read_stripped
from agent.host.machine import Machine
from agent.promise import bounds
from agent.promise.phases import CFN_INIT, LAUNCH, PHASES
from agent.promise.record import Record
from agent.promise.standing import is_foreign
from agent.state.store import Store, all_records
from agent.state.view import publish

RECENT_SECONDS = 10  # For IMDS to say whose the state from this very boot is.
BELIEVED_SECONDS = 2  # For IMDS to answer, before the state from an earlier boot stops being believed.


def ask_instance_id(machine: Machine, seconds: float = bounds.IMDS) -> str:
    """Ask IMDS for the instance's id. It is empty where IMDS is turned off."""
    # These load requests, for which a first boot must not wait before its guard is armed.
    from agent.aws import imds
    from agent.aws.instance import Instance

    if imds.is_disabled():
        return ""
    instance = Instance(imds.Imds(), machine.layout.runtime)
    return instance.identity(machine.deadline(seconds), fresh=True).id


def drop_foreign_state(machine: Machine) -> None:
    """Remove what was baked into the image, or raise OSError. Raises AgentError if there is no telling whose it is."""
    layout = machine.layout
    if not (layout.state / "runs").exists() and not layout.exit_code.exists():
        return

    lock = machine.lock("ownership")
    with contextlib.suppress(OSError):
        lock.acquire(2 * bounds.IMDS)
    try:
        is_baked_in = _state_is_foreign(machine)
        if is_baked_in:
            remove_state(machine)
        else:
            _confirm_state(machine)
    finally:
        lock.release()


def _state_is_foreign(machine: Machine) -> bool:
    try:
        stored = all_records(machine.layout)
    except OSError as error:
        raise AgentError("state_unreadable", f"cannot read the stored run: {error.strerror}") from error

    # cfn-init works without IMDS, so its records do not say whose they are.
    records = [record for record in stored.values() if record.phase not in CFN_INIT]
    if records:
        return _record_is_foreign(machine, records[0])

    launch = Store(machine.layout, LAUNCH)
    if not launch.directory.exists():
        return machine.layout.exit_code.exists()  # A marker with no run behind it was baked in.

    # The launch's record is damaged, but a success leaves the instance's id in a file's name too.
    succeeded_on = launch.succeeded_on()
    if succeeded_on is None:
        return False
    return succeeded_on != _await_instance_id(machine)


def _record_is_foreign(machine: Machine, record: Record) -> bool:
    is_from_this_boot = record.boot == machine.boot_id()
    if is_foreign(record, machine.firmware_id):
        return True

    # The firmware has agreed, or the record is from this boot, which cannot have been baked in.
    is_vouched_for = machine.firmware_id or is_from_this_boot
    if is_vouched_for and not machine.is_shared:
        return False

    if is_from_this_boot:
        try:
            instance_id = ask_instance_id(machine, RECENT_SECONDS)
        except AgentError:
            return False
    else:
        instance_id = _await_instance_id(machine)
    return is_foreign(record, firmware_id="", instance_id=instance_id)


def _await_instance_id(machine: Machine) -> str:
    """Only IMDS can tell whose the state is. While it does not answer, neither the status nor a marker shows it."""
    with contextlib.suppress(AgentError):
        return ask_instance_id(machine, BELIEVED_SECONDS)
    with contextlib.suppress(OSError):
        _mark_unconfirmed(machine)
    try:
        return ask_instance_id(machine)
    except AgentError as error:
        error.message = f"cannot tell whether the stored run is this instance's: {error.message}"
        raise


def _mark_unconfirmed(machine: Machine) -> None:
    layout = machine.layout
    if not layout.unconfirmed.exists():
        exit_code = read_stripped(layout.exit_code)  # The markers get this back if the state is confirmed.
        write_file(layout.unconfirmed, exit_code.encode())
    for marker in _markers(machine):
        machine.write_marker(marker, None)
    publish(machine)


def _confirm_state(machine: Machine) -> None:
    layout = machine.layout
    if not layout.unconfirmed.exists():
        return
    code = read_stripped(layout.unconfirmed)
    if code.isdecimal():
        for marker in _markers(machine):
            with contextlib.suppress(OSError, AgentError):
                machine.write_marker(marker, int(code))
    with contextlib.suppress(OSError):  # The caller would take that error for foreign state that cannot be removed.
        layout.unconfirmed.unlink()
    publish(machine)


def _markers(machine: Machine) -> list[Path]:
    request = Store(machine.layout, LAUNCH).request()
    if request and request.listening.marker:
        return [Path(request.listening.marker), machine.layout.exit_code]
    return [machine.layout.exit_code]


def remove_state(machine: Machine) -> None:
    layout = machine.layout
    machine.watcher().stop()
    for phase in PHASES:
        machine.guard(phase).stop()

    # The markers go first: they are what a deployment would believe.
    for marker in _markers(machine):
        files.remove(marker)
    files.remove(layout.status)
    files.remove(layout.instance_store)
    files.remove(layout.moved_state)

    folders = [
        layout.state / "runs",
        layout.state / "staging",
        layout.state / "formatting",
        layout.logs / "steps",
        layout.scripts,
    ]
    folders.extend(Store(layout, phase).runtime for phase in PHASES)
    for folder in folders:
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(folder)

    files.remove(layout.unconfirmed)
    for log_file in layout.logs.glob(f"{layout.agent_log.name}*"):
        log_file.unlink()
