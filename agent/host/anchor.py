"""Keeps hold of one of the agent's directories, as a step may mount a new disk over /var/lib or /var/log."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path


class Anchor:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._held: int | None = None
        self._filled: tuple[int, int] | None = None  # the directory that last got a copy

    def hold(self) -> None:
        if self._held is None:
            with contextlib.suppress(OSError):
                self._held = os.open(self._path, os.O_RDONLY | os.O_DIRECTORY)

    def covered(self) -> Path | None:
        """A way to the directory that was held, if its path now leads elsewhere."""
        if self._held is None:
            return None
        held = os.fstat(self._held)
        if not held.st_nlink or (held.st_dev, held.st_ino) == self._identity():  # deleted, or still in place
            return None
        return Path(f"/proc/self/fd/{self._held}")

    def carry_over(self) -> bool:
        """Copy a covered directory to what has taken its place, once. Tells whether it did."""
        covered = self.covered()
        if not covered or (self._filled and self._filled == self._identity()):
            return False
        import shutil

        shutil.copytree(
            covered, self._path, symlinks=True, ignore=shutil.ignore_patterns("staging"), dirs_exist_ok=True
        )
        self._filled = self._identity()
        return True

    def _identity(self) -> tuple[int, int] | None:
        try:
            found = self._path.stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        return found.st_dev, found.st_ino
