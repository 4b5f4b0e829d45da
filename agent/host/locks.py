"""Locks that the kernel frees when their holder dies, however it dies."""

from __future__ import annotations

import contextlib
import fcntl
import os
import time
from pathlib import Path

from agent.host.identity import ProcessId


class Lock:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._file: int | None = None

    def acquire(self, seconds: float | None = 0) -> bool:
        """Wait that long, or for ever with None."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        # Private, because anyone who can open a file can lock it.
        file = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600)
        until = time.monotonic() + (seconds or 0)
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | (0 if seconds is None else fcntl.LOCK_NB))
                break
            except BlockingIOError:
                if time.monotonic() >= until:
                    os.close(file)
                    return False
                time.sleep(0.01)
        self._file = file
        holder = ProcessId.of(os.getpid())
        with contextlib.suppress(OSError):
            os.pwrite(file, f"{holder.pid} {holder.started}".ljust(40).encode(), 0)
        return True

    def release(self) -> None:
        if self._file is not None:
            with contextlib.suppress(OSError):
                os.ftruncate(self._file, 0)
            os.close(self._file)
            self._file = None

    def holder(self) -> ProcessId | None:
        try:
            pid, _, started = self.path.read_text().strip().partition(" ")
            process = ProcessId(int(pid), started)
        except (OSError, ValueError):
            return None
        return process if process.pid > 0 and process.alive() else None
