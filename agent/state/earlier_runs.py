"""What a `run --again` takes over from the runs before it."""

from __future__ import annotations

from collections.abc import Iterable

from agent.promise.changes import EarlierChanges
from agent.promise.life import is_pooled
from agent.promise.phases import LAUNCH, ON_SERVICE, RERUN
from agent.promise.record import SUCCEEDED, Record
from agent.state.formats import DAMAGE
from agent.state.request import Request
from agent.state.store import Store, Unreadable

CHANGES = "changes"  # The re-run's private file.
PHASES_BEFORE = (LAUNCH, ON_SERVICE, RERUN)


def changes_so_far(stores: Iterable[Store]) -> EarlierChanges:
    """To be read before a re-run takes the last one's place. That one has the account of all that came before it."""
    runs = [(record, store) for store in stores if (record := store.peek())]
    changes = EarlierChanges()
    for record, store in sorted(runs, key=lambda run: run[0].number):
        if record.phase == RERUN:
            changes = changes_before(store) or changes
        steps = store.known_steps(record)
        changes = changes.after(record.number, steps)
        if _did_whole_config(record, store):
            changes = changes.without(steps)
    return changes


def changes_before(store: Store) -> EarlierChanges | None:
    """None unless it is a re-run that has stored them. Damage must not stop a repair by hand."""
    try:
        stored = store.private(CHANGES)
        return None if stored is None else EarlierChanges(*map(dict, stored))
    except (Unreadable, *DAMAGE):
        return None


def _did_whole_config(record: Record, store: Store) -> bool:
    if record.state != SUCCEEDED or record.phase == ON_SERVICE:
        return False
    if record.phase == LAUNCH:
        return not is_pooled(record)
    return (store.request() or Request()).part is None
