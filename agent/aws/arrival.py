"""Lets a file be read while it is still being downloaded."""

from __future__ import annotations

import errno
import io
import math
import os
import threading
from typing import IO, Any

from agent.deadline import POLL_SECONDS, Deadline
from agent.errors import Stopped

_BUFFER_BYTES = 1 << 18


class Arrival:
    """One attempt to fill a file, which lasts as long as its `with` block. A download that starts again has a new one.

    The attempt never changes the bytes that it has announced by `extend_to`.
    """

    def __init__(self, fd: int) -> None:
        self.has_reader = False
        self._fd = fd
        self._length = 0  # The file has no gap up to here.
        self._has_ended = False
        self._has_failed = False
        self._changed = threading.Condition()

    def __enter__(self) -> Arrival:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._changed:
            self._has_ended = True
            self._has_failed = error_type is not None
            self._changed.notify_all()

    def extend_to(self, length: int) -> None:
        with self._changed:
            self._length = length
            self._changed.notify_all()

    def open(self, deadline: Deadline) -> IO[bytes] | None:
        """Return a file whose reads wait for their bytes. Once the attempt has ended, return None."""
        with self._changed:
            if self._has_ended:  # The descriptor may have been closed by now.
                return None
            self.has_reader = True
            return io.BufferedReader(_Reader(self, os.dup(self._fd), deadline), _BUFFER_BYTES)

    def await_length(self, wanted: float, deadline: Deadline) -> int:
        """Wait until the file is that long, or is whole. Return its length."""
        with self._changed:
            while self._length < wanted and not self._has_ended:
                deadline.check()
                self._changed.wait(POLL_SECONDS)
            if self._has_failed:
                raise Stopped("download_failed", "the download broke off")
            return self._length


class _Reader(io.RawIOBase):
    def __init__(self, arrival: Arrival, fd: int, deadline: Deadline) -> None:
        self._arrival = arrival
        self._fd = fd
        self._deadline = deadline
        self._position = 0  # The descriptor's own position is shared with the download's.

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        length = self._arrival.await_length(self._position + 1, self._deadline)
        available = max(length - self._position, 0)
        count = os.preadv(self._fd, [memoryview(buffer)[:available]], self._position)
        self._position += count
        return count

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_CUR:
            offset += self._position
        elif whence == os.SEEK_END:
            offset += self._arrival.await_length(math.inf, self._deadline)
        if offset < 0:
            # A real file answers so, and zipfile relies on that for one that is very short.
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = offset
        return offset

    def close(self) -> None:
        if not self.closed:
            os.close(self._fd)
        super().close()
