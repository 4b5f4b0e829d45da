"""Reads what a `run --again` takes over from the runs before it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from agent.promise.changes import EarlierChanges
from agent.promise.life import is_pooled
from agent.promise.phases import LAUNCH, ON_SERVICE, RERUN
from agent.promise.record import SUCCEEDED, Record
from agent.state.formats import DAMAGE
from agent.state.request import Earlier, Request
from agent.state.store import Store, Unreadable

PHASES_BEFORE = (LAUNCH, ON_SERVICE, RERUN)


def read_earlier_runs(stores: Iterable[Store]) -> Earlier:
    """Call this before a re-run replaces the last re-run, whose request sums up all the re-runs before it."""
    captures: dict[str, tuple[Any, bool]] = {}
    changes = EarlierChanges()
    follows_rerun = False

    for record, store in _oldest_first(stores):
        request = store.request() or Request()
        did_whole_config = _did_whole_config(record, request)
        if record.phase == RERUN:
            captures.update(request.earlier.captures)
            changes = request.earlier.changes or changes
            follows_rerun = did_whole_config or request.earlier.follows_rerun
        captures.update(_stored_captures(store))

        steps = store.known_steps(record)
        changes = changes.after(record.number, steps)
        if did_whole_config:
            changes = changes.without(steps)

    return Earlier(captures, changes, follows_rerun)


def _oldest_first(stores: Iterable[Store]) -> list[tuple[Record, Store]]:
    runs = []
    for store in stores:
        record = store.peek()
        if record:
            runs.append((record, store))
    return sorted(runs, key=lambda run: run[0].number)


def _stored_captures(store: Store) -> dict[str, tuple[Any, bool]]:
    try:
        values = store.private("values") or {}
        return dict(values.get("captures", {}))
    except (Unreadable, *DAMAGE):
        # Damage must not stop a repair by hand.
        return {}


def _did_whole_config(record: Record, request: Request) -> bool:
    if record.state != SUCCEEDED or record.phase == ON_SERVICE:
        return False
    if record.phase == LAUNCH:
        return not is_pooled(record)
    return request.part is None
