"""State belongs to one instance. This tells whose it is, and removes it."""

from __future__ import annotations

import contextlib
import shutil
from pathlib import Path

from agent.errors import AgentError
from agent.host import files
from agent.host.durable import write_file
from agent.host.identity import read_word
from agent.host.machine import Machine
from agent.promise import bounds
from agent.promise.phases import CFN_INIT, LAUNCH, PHASES
from agent.promise.standing import is_foreign
from agent.state.store import Store, all_records
from agent.state.view import publish

RECENT_SECONDS = 10  # for IMDS, about state from this very boot
GLANCE_SECONDS = 2  # for IMDS, before state from an earlier boot stops being believed


def ask_instance_id(machine: Machine, seconds: float = bounds.IMDS) -> str:
    """Empty where IMDS is turned off."""
    from agent.aws import imds
    from agent.aws.instance import Instance

    if imds.is_disabled():
        return ""
    return Instance(imds.Imds(), machine.layout.runtime).identity(machine.deadline(seconds), fresh=True).id


def drop_foreign_state(machine: Machine) -> None:
    """Remove what was baked into the image, or raise OSError. Raises AgentError if there is no telling whose it is."""
    layout = machine.layout
    if not (layout.state / "runs").exists() and not layout.exit_code.exists():
        return
    lock = machine.lock("ownership")
    with contextlib.suppress(OSError):
        lock.acquire(2 * bounds.IMDS)
    try:
        if _state_is_foreign(machine):
            remove_state(machine)
        else:
            _confirm_state(machine)
    finally:
        lock.release()


def _state_is_foreign(machine: Machine) -> bool:
    layout = machine.layout
    try:
        # cfn-init works without IMDS, so its records do not say whose they are.
        records = [record for record in all_records(layout).values() if record.phase not in CFN_INIT]
    except OSError as error:
        raise AgentError("state_unreadable", f"cannot read the stored run: {error.strerror}") from error
    if not records:
        launch = Store(layout, LAUNCH)
        if not launch.directory.exists():
            return layout.exit_code.exists()  # a marker with no run behind it
        witness = launch.succeeded_on()  # the record is damaged
        return witness is not None and witness != _ask_or_doubt(machine)
    record, this_boot = records[0], records[0].boot == machine.boot_id()
    if is_foreign(record, machine.firmware_id):
        return True
    if (machine.firmware_id or this_boot) and not machine.is_shared:  # this boot cannot have been baked in
        return False
    if not this_boot:
        return is_foreign(record, "", _ask_or_doubt(machine))
    try:
        return is_foreign(record, "", ask_instance_id(machine, RECENT_SECONDS))
    except AgentError:
        return False


def _ask_or_doubt(machine: Machine) -> str:
    """Only IMDS can tell whose the state is. While it does not answer, neither the status nor a marker shows it."""
    with contextlib.suppress(AgentError):
        return ask_instance_id(machine, GLANCE_SECONDS)
    with contextlib.suppress(OSError):
        _doubt_state(machine)
    try:
        return ask_instance_id(machine)
    except AgentError as error:
        error.message = f"cannot tell whether the stored run is this instance's: {error.message}"
        raise


def _doubt_state(machine: Machine) -> None:
    layout = machine.layout
    if not layout.unconfirmed.exists():
        write_file(layout.unconfirmed, read_word(layout.exit_code).encode())  # what the markers are to hold again
    for marker in _markers(machine):
        machine.write_marker(marker, None)
    publish(machine)


def _confirm_state(machine: Machine) -> None:
    layout = machine.layout
    if not layout.unconfirmed.exists():
        return
    code = read_word(layout.unconfirmed)
    for marker in _markers(machine) if code.isdecimal() else ():
        with contextlib.suppress(OSError, AgentError):
            machine.write_marker(marker, int(code))
    with contextlib.suppress(OSError):  # the caller would take that error for foreign state that cannot be removed
        layout.unconfirmed.unlink()
    publish(machine)


def _markers(machine: Machine) -> list[Path]:
    request = Store(machine.layout, LAUNCH).request()
    declared = [Path(request.listening.marker)] if request and request.listening.marker else []
    return [*declared, machine.layout.exit_code]


def remove_state(machine: Machine) -> None:
    layout = machine.layout
    for sidecar in (machine.watcher(), *map(machine.guard, PHASES)):
        sidecar.stop()
    # The markers go first: they are what a deployment would believe.
    for marker in _markers(machine):
        files.remove(marker)
    files.remove(layout.status)
    files.remove(layout.instance_store)
    files.remove(layout.moved_state)
    folders = [layout.state / "runs", layout.state / "staging", layout.state / "formatting", layout.logs / "steps"]
    for folder in (*folders, layout.scripts, *(Store(layout, phase).runtime for phase in PHASES)):
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(folder)
    files.remove(layout.unconfirmed)
    for log in layout.logs.glob(f"{layout.agent_log.name}*"):
        log.unlink()
