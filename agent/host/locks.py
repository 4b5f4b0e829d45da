"""Locks that the kernel frees when their holder dies, however it dies."""

from __future__ import annotations

import contextlib
import fcntl
import os
import threading
from pathlib import Path

from agent.deadline import Clock
from agent.host.identity import ProcessId
from agent.promise.record import Owner

# The holder's name is padded to this width, so that it overwrites the whole of an earlier one.
_HOLDER_WIDTH = 40


class Lock:
    """A locked file, which holds the pid and the start time of its holder."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._fd: int | None = None
        self._mutex = threading.RLock()

    def acquire(self, seconds: float = 0) -> bool:
        return Clock().wait(self.keep, seconds)

    def keep(self) -> bool:
        """Take the lock, or take it again if its file was deleted. Return whether this process holds it."""
        with self._mutex:
            if self._is_held():
                return True
            return self._take()

    def release(self) -> None:
        with self._mutex:
            if self._fd is None:
                return
            with contextlib.suppress(OSError):
                os.ftruncate(self._fd, 0)
            os.close(self._fd)
            self._fd = None

    def holder(self) -> Owner | None:
        try:
            pid, _, started = self.path.read_text().strip().partition(" ")
            process = ProcessId(int(pid), started)
            is_alive = process.pid > 0 and process.alive()
        except (OSError, ValueError):
            return None
        return Owner(process.pid, process.started) if is_alive else None

    def _is_held(self) -> bool:
        if self._fd is None:
            return False
        try:
            return os.path.samestat(os.fstat(self._fd), os.stat(self.path))
        except FileNotFoundError:
            return False

    def _take(self) -> bool:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        # The file is private, because anyone who can open a file can lock it.
        fd = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(fd)
            return False

        self.release()  # A file that was deleted may still be open.
        self._fd = fd
        with contextlib.suppress(OSError):
            holder = ProcessId.of(os.getpid())
            name = f"{holder.pid} {holder.started}".ljust(_HOLDER_WIDTH)
            os.pwrite(fd, name.encode(), 0)
        return True
