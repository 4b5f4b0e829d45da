"""The one loop that writes all of some bytes, as a single write may take only a part of them."""

from __future__ import annotations

import os
import select

from agent.deadline import Deadline


def write_all(fd: int, data: bytes, deadline: Deadline | None = None) -> None:
    """Wait whenever a non-blocking descriptor is full. Once the deadline has passed, the rest is dropped."""
    unwritten = memoryview(data)
    while unwritten:
        if deadline and deadline.stopped():
            return
        try:
            count = os.write(fd, unwritten)
        except BlockingIOError:
            timeout = deadline.remaining() if deadline else None
            select.select([], [fd], [], timeout)
        else:
            unwritten = unwritten[count:]
