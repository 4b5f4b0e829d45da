"""The note of a drain that waits for its termination hook. The watcher, `_drain_wait` and `status` share it."""

from __future__ import annotations

from typing import NamedTuple

from agent.promise.life import Records, latest
from agent.state.store import PUBLIC, Store

_NOTE = "drain-wait"


class DrainWait(NamedTuple):
    run_number: int  # This was the latest run when the wait began.
    target: str
    since: float  # This and the next are readings of the monotonic clock.
    until: float  # The drain begins then. Only an answer from the group puts that off.
    warning: str  # It says what is odd about a drain that begins at that time, if anything is.


def read_drain_wait(launch: Store, records: Records) -> DrainWait | None:
    """Return the wait that is going on now, if there is one."""
    fields = launch.recall(_NOTE)
    if not fields:
        return None
    wait = DrainWait(*fields)
    return wait if wait.run_number == latest(records).number else None


def write_drain_wait(launch: Store, wait: DrainWait | None) -> None:
    launch.remember(_NOTE, wait, PUBLIC)
