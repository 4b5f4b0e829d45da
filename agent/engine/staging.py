"""The room that early downloads borrow on the agent's own disk, and give back when a step wants it."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import threading
from pathlib import Path

from agent.deadline import POLL_SECONDS, Deadline
from agent.errors import Stopped

# The part of the free space that may be borrowed. It is small, as a step can claim the rest in an instant.
SHARE = 0.1
# The room is given back when only this part of the space that was free at first is left.
LOW_WATER = 0.4


class Staging:
    def __init__(self, directory: Path) -> None:
        self.lease = Deadline()  # This ends when the room is given back.
        self._directory = directory
        self._numbers = itertools.count()
        self._reserved: dict[Path, int] = {}
        self._room = 0  # In bytes.
        self._is_open = False
        self._lock = threading.Lock()

    def create(self) -> tuple[Path, int]:
        """Create a private file, and return its path and its descriptor."""
        with self._lock:
            self.lease.check()
            if not self._is_open:
                self._open()
            path = self._directory / str(next(self._numbers))
            return path, os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)

    def reserve(self, path: Path, size: int) -> None:
        with self._lock:
            self.lease.check()
            held = self._reserved.get(path, 0)
            if size - held > self._room:
                raise Stopped("download_failed", "there is no room to fetch it early")
            if size > held:
                self._room -= size - held
                self._reserved[path] = size

    def hand_over(self, path: Path) -> bool:
        """Give the file to its step. Tell whether it is still there, as it may have been deleted for its room."""
        with self._lock:
            self._room += self._reserved.pop(path, 0)
            return not self.lease.stopped()

    def delete(self, path: Path) -> None:
        self.hand_over(path)
        _unlink(path)

    def close(self) -> None:
        self._give_back()
        shutil.rmtree(self._directory, ignore_errors=True)

    def _open(self) -> None:
        shutil.rmtree(self._directory, ignore_errors=True)
        self._directory.mkdir(0o700, parents=True)
        free = shutil.disk_usage(self._directory).free
        threading.Thread(target=self._watch, args=[free * LOW_WATER], daemon=True).start()
        self._room = int(free * SHARE)
        self._is_open = True

    def _watch(self, least_free: float) -> None:
        with contextlib.suppress(OSError):  # A step has deleted the directory, or mounted over it.
            while not self.lease.stopped() and shutil.disk_usage(self._directory).free >= least_free:
                self.lease.sleep(POLL_SECONDS)
        self._give_back()

    def _give_back(self) -> None:
        with self._lock:
            self.lease.cancel(Stopped("download_failed", "the room is wanted back"))
            while self._reserved:
                path, _ = self._reserved.popitem()
                _unlink(path)


def _unlink(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
