"""Shares memory and the network among downloads: one whose step is due goes before one that began early."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator

from agent.deadline import POLL_SECONDS, Deadline

PARTS_AT_ONCE = 8
# A download that is over sooner than this holds no other up, so that many small ones still go side by side.
QUICK_SECONDS = 1

# A part needs a slot, so that many large objects take no more memory than two.
# There are two sets, so that an early download never holds a slot that a due one needs.
_due_slots = threading.BoundedSemaphore(PARTS_AT_ONCE)
_early_slots = threading.BoundedSemaphore(PARTS_AT_ONCE)
_due_since: dict[Priority, float] = {}


class Priority:
    """The priority of one download. It counts as early, except inside `due`."""

    @contextlib.contextmanager
    def due(self) -> Iterator[None]:
        _due_since[self] = time.monotonic()
        try:
            yield
        finally:
            del _due_since[self]

    def give_way(self, deadline: Deadline) -> None:
        """Hold an early download back, between two reads, while a due one needs the network."""
        while self not in _due_since and _is_a_due_download_slow():
            deadline.check()
            deadline.sleep(POLL_SECONDS)

    @contextlib.contextmanager
    def part_slot(self, deadline: Deadline) -> Iterator[None]:
        while True:
            slots = _due_slots if self in _due_since else _early_slots
            has_slot = slots.acquire(timeout=POLL_SECONDS)
            if has_slot:
                break
            deadline.check()

        try:
            yield
        finally:
            slots.release()


def _is_a_due_download_slow() -> bool:
    start_times = _due_since.copy().values()  # Other threads change the original.
    return any(time.monotonic() - since > QUICK_SECONDS for since in start_times)
