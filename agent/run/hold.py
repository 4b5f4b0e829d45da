"""`_hold`: holds up a shutdown that comes while a launch awaits the userdata.

A script that ends in `reboot` would race with the shutdown, and its exit code would be lost. A power-off would take the
network away before anyone was told. The runner deals with both, and this gives it the time.
"""

from __future__ import annotations

from agent.host.machine import Machine
from agent.host.shutdown import Shutdown
from agent.promise import bounds
from agent.promise.phases import LAUNCH, ON_SERVICE
from agent.promise.record import FAILED, PENDING, SUCCEEDED, Record
from agent.promise.standing import Standing
from agent.run.parts import Parts
from agent.state.request import Request
from agent.state.run import CLOUD_INIT, UNITS, awaited_kind
from agent.state.standing import read_standing
from agent.state.store import Store


def hold_shutdown(parts: Parts) -> None:
    machine = parts.machine
    shutdown = machine.announce_shutdown()
    if shutdown is None:  # Someone has only stopped the unit.
        return
    machine.clock.wait(lambda: not _is_needed(parts, shutdown), bounds.SCRIPT_IN_SHUTDOWN + bounds.PATIENCE)


def _is_needed(parts: Parts, shutdown: Shutdown) -> bool:
    for phase in (LAUNCH, ON_SERVICE):
        store = parts.store(phase)
        standing, record = read_standing(parts.machine, store)
        if not record:
            continue
        if _must_signal_before_power_off(parts.machine, record, shutdown):
            return True
        is_at_work = standing in (Standing.QUEUED, Standing.RUNNING)
        if is_at_work and _awaits_userdata(store, record):
            return True
    return False


def _awaits_userdata(store: Store, record: Record) -> bool:
    request = store.request() or Request()
    return awaited_kind(store, record, request) in (CLOUD_INIT, UNITS)


def _must_signal_before_power_off(machine: Machine, record: Record, shutdown: Shutdown) -> bool:
    """A host that powers off may never boot again, so what is left to send would be lost."""
    if record.boot != machine.boot_id():
        return False
    if record.powers_off:
        return _is_still_reporting(machine, record)

    # This is a stop from outside, or the run failed before it could see the userdata power off. Only a listener that
    # is known to wait holds it up: a search for others would delay a warm pool's stop until a drain's hook times out.
    return shutdown is Shutdown.POWER_OFF and _has_listener_waiting_for_failure(record)


def _is_still_reporting(machine: Machine, record: Record) -> bool:
    """The guard gets its time for a failure too, even to look for a stack whose tags are late."""
    owes_failure = record.owes and record.state != SUCCEEDED
    return owes_failure or machine.is_alive(record.owner)


def _has_listener_waiting_for_failure(record: Record) -> bool:
    if record.state != FAILED:
        return False
    return any(signal.open and signal.state == PENDING for signal in record.signals)
