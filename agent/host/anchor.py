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
        """Take hold of the directory; or of its successor, if it was deleted."""
        if self._held is not None and os.fstat(self._held).st_nlink:
            return
        with contextlib.suppress(OSError):
            opened = os.open(self._path, os.O_RDONLY | os.O_DIRECTORY)
            if self._held is None:
                self._held = opened
            else:  # under the same number, as other threads may be using it
                os.dup2(opened, self._held, inheritable=False)
                os.close(opened)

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
        from agent.host.durable import write_file

        for folder, folders, names in os.walk(covered):
            folders[:] = [name for name in folders if name != "staging"]
            for name in sorted(names):  # a record before its journal, which alone would read as damage
                with contextlib.suppress(FileNotFoundError):
                    source = Path(folder, name)
                    write_file(
                        self._path / source.relative_to(covered), source.read_bytes(), source.stat().st_mode & 0o777
                    )
        self._filled = self._identity()
        return True

    def _identity(self) -> tuple[int, int] | None:
        try:
            found = self._path.stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        return found.st_dev, found.st_ino
