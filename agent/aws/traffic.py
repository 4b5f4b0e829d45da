"""Shares memory and the network among downloads: one whose step is due goes before one that began early.

Each download has one connection of its own, so that no other can bring it to a stop. For each more it needs a slot.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections import Counter
from collections.abc import Iterator

from agent.aws.slot_limit import FIRST_SLOTS, SlotLimit, most_slots_for
from agent.deadline import POLL_SECONDS, Deadline

# A download that is over sooner than this holds no other up, so that many small ones still go side by side.
QUICK_SECONDS = 1


class Priority:
    """The priority of one download. It counts as early, except inside `due`."""

    @contextlib.contextmanager
    def due(self) -> Iterator[None]:
        _due_since[self] = time.monotonic()
        try:
            yield
        finally:
            del _due_since[self]

    def is_due(self) -> bool:
        return self in _due_since

    def give_way(self, deadline: Deadline) -> None:
        """Hold an early download back, between two reads, while a due one needs the network."""
        while not self.is_due() and _is_a_due_download_slow():
            deadline.check()
            deadline.sleep(POLL_SECONDS)


class Slots:
    """Counts the slots in use. Due and early downloads are counted apart, so an early one never keeps a due one out."""

    def __init__(self) -> None:
        memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self._limit = SlotLimit(most_slots_for(memory_bytes))
        self._held: Counter[Priority] = Counter()
        self._connection_count = 0
        self._lock = threading.Lock()

    def take(self, priority: Priority) -> bool:
        """Take a slot if one is free, and tell whether one was."""
        with self._lock:
            if not self._held:
                self._limit.start_over(time.monotonic())
            if self._free_count(priority.is_due()) <= 0:
                return False
            self._held[priority] += 1
            return True

    def release(self, priority: Priority) -> None:
        with self._lock:
            self._held[priority] -= 1
            if not self._held[priority]:
                del self._held[priority]

    def is_over_limit(self, priority: Priority) -> bool:
        with self._lock:
            return self._free_count(priority.is_due()) < 0

    @contextlib.contextmanager
    def connection(self) -> Iterator[None]:
        """Count a connection that is in use, whether it has a slot or not."""
        with self._lock:
            self._connection_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._connection_count -= 1

    def note_bytes(self, count: int) -> None:
        with self._lock:
            now = time.monotonic()
            speed = self._limit.measure(count, now)
            if not speed:
                return
            # A higher limit can help only if every slot is in use.
            are_all_slots_taken = self._free_count(is_due=True) <= 0
            if are_all_slots_taken:
                self._limit.note_speed(speed, self._connection_count, now)

    def note_slow_down(self) -> None:
        with self._lock:
            self._limit.note_slow_down(time.monotonic())

    def _free_count(self, is_due: bool) -> int:
        in_use = sum(count for priority, count in self._held.items() if priority.is_due() == is_due)
        if is_due:
            return self._limit.slots - in_use
        # The step that is running may need the network too, so early downloads never get more than at first.
        return min(self._limit.slots, FIRST_SLOTS) - in_use


_due_since: dict[Priority, float] = {}
SLOTS = Slots()


def _is_a_due_download_slow() -> bool:
    start_times = _due_since.copy().values()  # Other threads change the original.
    return any(time.monotonic() - since > QUICK_SECONDS for since in start_times)
