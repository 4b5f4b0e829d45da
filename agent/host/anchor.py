"""Keeps hold of one of the agent's directories, as a step may mount a new disk over /var/lib or /var/log."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from agent.host.durable import write_file

_PERMISSION_BITS = 0o777


class Anchor:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._fd: int | None = None
        self._last_copied_to: tuple[int, int] | None = None  # This is a directory's device and inode.

    def hold(self) -> None:
        """Open the directory. If the one that was open has been deleted, open its successor."""
        if self._fd is not None and not _is_deleted(self._fd):
            return

        with contextlib.suppress(OSError):
            fd = os.open(self._path, os.O_RDONLY | os.O_DIRECTORY)
            if self._fd is None:
                self._fd = fd
            else:
                # The descriptor keeps its number, as other threads may be using it.
                os.dup2(fd, self._fd, inheritable=False)
                os.close(fd)

    def covered(self) -> Path | None:
        """Return a path to the directory that is held, if its own path now leads elsewhere."""
        if self._fd is None or _is_deleted(self._fd):
            return None

        held = os.fstat(self._fd)
        is_in_place = (held.st_dev, held.st_ino) == self._identity_at_path()
        if is_in_place:
            return None
        return Path(f"/proc/self/fd/{self._fd}")

    def carry_over(self) -> bool:
        """Copy a covered directory to what has taken its place, once. Return whether it was copied."""
        covered = self.covered()
        if not covered:
            return False
        if self._last_copied_to and self._last_copied_to == self._identity_at_path():
            return False

        _copy_files(covered, self._path)
        self._last_copied_to = self._identity_at_path()
        return True

    def _identity_at_path(self) -> tuple[int, int] | None:
        try:
            status = self._path.stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        return status.st_dev, status.st_ino


def _is_deleted(fd: int) -> bool:
    return os.fstat(fd).st_nlink == 0


def _copy_files(source_root: Path, target_root: Path) -> None:
    for directory, subdirectories, names in os.walk(source_root):
        if "staging" in subdirectories:
            subdirectories.remove("staging")

        # Sorting puts record.json before steps.jsonl, which alone would read as damaged state.
        for name in sorted(names):
            source = Path(directory, name)
            target = target_root / source.relative_to(source_root)
            with contextlib.suppress(FileNotFoundError):
                write_file(target, source.read_bytes(), source.stat().st_mode & _PERMISSION_BITS)
