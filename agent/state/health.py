"""What is kept of the health check between two of its runs. It is all in the launch's store."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from agent.promise.health import Count
from agent.state.store import PUBLIC, Store, Unreadable

_COUNT = "health"
_RENEWED = "health-values"
_PASSED = "health-passed"
_TRIALS = "health-trials"


def recall_count(store: Store) -> Count | None:
    fields = store.recall(_COUNT)
    try:
        return Count(*fields)
    except TypeError:
        return None


def keep_count(store: Store, count: Count) -> None:
    """It is under /run, so a restart of the watcher keeps it and a reboot clears it. `status` needs no root for it."""
    store.remember(_COUNT, list(count), PUBLIC)


def keep_renewed_values(store: Store, values: Mapping[str, Any] | None) -> None:
    store.remember(_RENEWED, values)


def with_renewed_values(store: Store, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the check's settings, with any values that have changed since the launch under the key "renewed"."""
    return {**settings, "renewed": store.recall(_RENEWED)}


def keep_pass(store: Store, run_number: int) -> None:
    """Store, for later boots, that the check has passed since that run."""
    with contextlib.suppress(OSError):
        store.save_private(_PASSED, run_number)


def has_passed_since(store: Store, run_number: int) -> bool:
    try:
        return bool(store.private(_PASSED) == run_number)
    except Unreadable:
        return False


def keep_trials(store: Store, ends: Mapping[str, float], valid_until: float) -> None:
    """Note the time from which each of the group's instances counts as serving."""
    store.remember(_TRIALS, {"ends": ends, "valid_until": valid_until})


def recall_trials(store: Store, now: float) -> dict[str, float] | None:
    """Return None if the group has not been looked at lately."""
    note = store.recall(_TRIALS)
    if not note or now > note["valid_until"]:
        return None
    return dict(note["ends"])
