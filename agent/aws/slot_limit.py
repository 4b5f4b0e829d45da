"""Decides how many connections the downloads may add: more while that adds speed, and fewer when S3 asks."""

from __future__ import annotations

import math

FIRST_SLOTS = 8
MOST_SLOTS = 128
# A connection takes little more than 1 MiB, so all of them together take a small share of any instance's memory.
MEMORY_FOR_A_SLOT = 16 << 20

# The connections are doubled each time that the speed has grown by this factor.
WORTHWHILE_GAIN = 1.5
# Bytes are counted a block at a time, so a sample needs a block from each connection, as well as some time.
SAMPLE_SECONDS = 0.1
SAMPLE_BYTES_FOR_A_SLOT = 1 << 20
# The speed is still climbing while each sample beats the one before by this factor.
CLIMB = 1.15

# The refusals that come within this time are answers to the same burst of requests, and count as one.
BURST_SECONDS = 1
# The limit does not rise for this long after S3 has said to slow down.
CALM_SECONDS = 5


def most_slots_for(memory_bytes: int) -> int:
    affordable = memory_bytes // MEMORY_FOR_A_SLOT
    return max(FIRST_SLOTS, min(affordable, MOST_SLOTS))


class SlotLimit:
    def __init__(self, most: int) -> None:
        self.slots = FIRST_SLOTS
        self._most = most
        self._speed_to_beat = 0.0
        self._last_speed = 0.0
        self._slowed_at = -math.inf
        self._sample_began: float | None = None
        self._sample_bytes = 0

    def start_over(self, now: float) -> None:
        """Forget what earlier downloads showed, as the next may come from somewhere else."""
        if self._is_calming_down(now):
            return
        self.slots = FIRST_SLOTS
        self._speed_to_beat = 0
        self._last_speed = 0
        self._sample_began = None

    def measure(self, byte_count: int, now: float) -> float | None:
        """Count bytes that have arrived. If they complete a sample, return its speed, in bytes a second."""
        if self._sample_began is None:
            self._begin_sample(now)
            return None

        self._sample_bytes += byte_count
        seconds = now - self._sample_began
        has_enough_bytes = self._sample_bytes >= self.slots * SAMPLE_BYTES_FOR_A_SLOT
        if seconds <= SAMPLE_SECONDS or not has_enough_bytes:
            return None

        speed = self._sample_bytes / seconds
        self._begin_sample(now)
        return speed

    def note_speed(self, speed: float, connections: int, now: float) -> None:
        """Raise the limit if the speed has grown enough. `connections` includes those that hold no slot.

        New connections take a while to deliver, so a sample that shows no gain is no reason to stop looking.
        And a speed that is still climbing is not judged, or the rest of its climb would pass for the next gain.
        """
        is_climbing = speed > self._last_speed * CLIMB
        self._last_speed = speed
        if is_climbing or self._is_calming_down(now):
            return
        if speed < self._speed_to_beat:
            return
        self.slots = min(self.slots + connections, self._most)
        self._speed_to_beat = speed * WORTHWHILE_GAIN

    def note_slow_down(self, now: float) -> None:
        if now - self._slowed_at < BURST_SECONDS:
            return
        self.slots = max(self.slots // 2, 1)
        self._speed_to_beat = 0
        self._slowed_at = now

    def _is_calming_down(self, now: float) -> bool:
        return now - self._slowed_at < CALM_SECONDS

    def _begin_sample(self, now: float) -> None:
        self._sample_began = now
        self._sample_bytes = 0
