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


class Lock:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._file: int | None = None
        self._mutex = threading.RLock()

    def acquire(self, seconds: float = 0) -> bool:
        return Clock().wait(self.keep, seconds)

    def keep(self) -> bool:
        """Take it; or take it again, if its file was deleted. Tells whether it is ours."""
        with self._mutex:
            return self._keep()

    def _keep(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            if self._file is not None and os.path.samestat(os.fstat(self._file), os.stat(self.path)):
                return True
        self.path.parent.mkdir(parents=True, exist_ok=True)
        # Private, because anyone who can open a file can lock it.
        file = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(file)
            return False
        self.release()
        self._file = file
        with contextlib.suppress(OSError):
            holder = ProcessId.of(os.getpid())
            os.pwrite(file, f"{holder.pid} {holder.started}".ljust(40).encode(), 0)
        return True

    def release(self) -> None:
        with self._mutex:
            if self._file is not None:
                with contextlib.suppress(OSError):
                    os.ftruncate(self._file, 0)
                os.close(self._file)
                self._file = None

    def holder(self) -> Owner | None:
        try:
            pid, _, started = self.path.read_text().strip().partition(" ")
            process = ProcessId(int(pid), started)
            return Owner(*process) if process.pid > 0 and process.alive() else None
        except (OSError, ValueError):
            return None
