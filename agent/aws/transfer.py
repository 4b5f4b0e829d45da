"""What a download from S3 and one from the web have in common."""

from __future__ import annotations

import os
from typing import Callable, NamedTuple

from agent.aws.arrival import Arrival
from agent.deadline import Deadline

Progress = Callable[[int, int], None]  # It is told the bytes so far, and the bytes in all.
Follow = Callable[[Arrival], None]  # It is told of each attempt, and may read the file as that fills it.


class Downloaded(NamedTuple):
    size: int
    version: str
    sha256: str  # It may be empty unless it was asked for.
    encryption: str = ""  # S3's name for it. Under some, the ETag is not the object's MD5.
    encoding: str = ""  # A web server's Content-Encoding, which has not been undone.
    arrival: Arrival | None = None  # The attempt that filled the file.


class OutageTimer:
    """Bounds an outage, not a download: its deadline starts again whenever the download gets further than before."""

    def __init__(self, outer: Deadline, seconds: float) -> None:
        self.deadline = outer.at_most(seconds)
        self._seconds = seconds
        self._furthest = 0

    def note_progress(self, position: int) -> None:
        if position > self._furthest:
            self._furthest = position
            self.deadline.reset(self._seconds)


def write_at(fd: int, data: bytes, position: int) -> int:
    """Write all of the data, and return the position after it. The threads share the file, so none may seek."""
    unwritten = memoryview(data)
    while unwritten:
        count = os.pwrite(fd, unwritten, position)
        unwritten = unwritten[count:]
        position += count
    return position
