"""Reads a run's record, and gathers the facts that its standing rests on."""

from __future__ import annotations

from typing import NamedTuple

from agent.host.machine import Machine
from agent.promise.record import Record
from agent.promise.standing import Facts, Standing, standing
from agent.state.store import Store, Unreadable


class RunStanding(NamedTuple):
    standing: Standing
    record: Record | None


def read_standing(machine: Machine, store: Store, last_seen: Record | None = None) -> RunStanding:
    """Say where a run stands. `last_seen` replaces an unfinished run's record that has been deleted or damaged."""
    record, is_damaged = _load(store, last_seen)

    is_owner_alive = False
    if record and record.owes:
        is_owner_alive = machine.is_alive(record.owner)
        if not is_owner_alive:
            # The owner may have written once more, between our read and its exit.
            newest, _ = _load(store, last_seen)
            if newest != record:
                return read_standing(machine, store, last_seen)

    facts = Facts(machine.boot_id(), machine.clock.now(), machine.firmware_id, is_owner_alive, damaged=is_damaged)
    if standing(record, facts) is Standing.ORPHANED:
        # systemd is slow to ask, and only an orphan's standing depends on its answer.
        facts = facts._replace(stopping=machine.is_stopping())
    return RunStanding(standing(record, facts), record)


def _load(store: Store, last_seen: Record | None) -> tuple[Record | None, bool]:
    """Return the record, and whether the stored one is damaged."""
    fallback = None
    if last_seen and last_seen.owes:
        fallback = last_seen

    try:
        record = store.load()
    except Unreadable:
        return fallback, True
    return record or fallback, False
