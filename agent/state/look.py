"""Gathers the facts that a run's standing rests on."""

from __future__ import annotations

from agent.host.machine import Machine
from agent.promise.record import Record
from agent.promise.standing import Facts, Standing, standing
from agent.state.store import Store, Unreadable


def look(machine: Machine, store: Store, last_seen: Record | None = None) -> tuple[Standing, Record | None]:
    """`last_seen` stands in for an unfinished run's record that has since been deleted or damaged."""
    record, damaged = _load(store, last_seen)
    alive = bool(record and record.owes and machine.is_alive(record.owner))
    if record and record.owes and not alive and _load(store, last_seen)[0] != record:
        return look(machine, store, last_seen)  # its owner wrote once more before it left
    facts = Facts(machine.boot_id(), machine.clock.now(), machine.firmware_id, alive, damaged=damaged)
    found = standing(record, facts)
    if found is Standing.ORPHANED:  # only now, as systemd is slow to ask
        found = standing(record, facts._replace(stopping=machine.is_stopping()))
    return found, record


def _load(store: Store, last_seen: Record | None) -> tuple[Record | None, bool]:
    fallback = last_seen if last_seen and last_seen.owes else None
    try:
        return store.load() or fallback, False
    except Unreadable:
        return fallback, True
