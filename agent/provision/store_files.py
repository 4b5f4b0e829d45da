"""Copies the files on an instance store to the root volume, and puts them back once a stop has wiped the store."""

from __future__ import annotations

import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from agent.errors import AgentError
from agent.host import files
from agent.host.durable import sync_disks, write_file
from agent.provision.tools import Tools, complaint

HINT = "write those files in on_service, or delete them before the steps end"
_USABLE_SHARE_OF_FREE_SPACE = 0.8
_BLOCK_BYTES = 512
_MEBIBYTE = 1 << 20
_CHANGED_WHILE_READ = 1  # tar exits with this if a service was writing to a file. The archive is whole all the same.
# Extended attributes include SELinux labels and ACLs.
_TAR = ("tar", "--numeric-owner", "--xattrs", "--xattrs-include=*")


class StoreFiles(NamedTuple):
    """What is on one instance store, apart from what the recipe builds."""

    point: str
    directories: Collection[str]  # The recipe makes these, but not what is in them.
    swap_files: Collection[str]

    def first(self) -> str:
        """Return the path of any one of the files, or "" if there are none."""
        return next(self._paths(), "")

    def copy_to(self, archive: Path, tools: Tools) -> None:
        files.remove(archive)
        self._check_room(archive.parent)
        write_file(archive, b"", 0o600)  # tar keeps this mode.

        left_out = [f"--exclude=./{os.path.relpath(path, self.point)}" for path in self._left_out()]
        options = ["--sparse", "--one-file-system", "--anchored", "--no-wildcards", *left_out]
        try:
            status, output = tools.attempt(*_TAR, "--create", f"--file={archive}", *options, "-C", self.point, ".")
            if status not in (0, _CHANGED_WHILE_READ):
                raise AgentError("step_failed", complaint("tar", status, output), HINT)
        except (AgentError, OSError):  # Time may have run out, too.
            files.remove(archive)
            raise
        sync_disks()

    def put_back(self, archive: Path, tools: Tools) -> bool:
        """Extract the archive if the store was wiped, or an earlier extraction was cut off. Tell whether it did."""
        unfinished = archive.with_suffix(".unfinished")
        has_survived = bool(self.first()) and not unfinished.exists()
        if has_survived:
            return False

        write_file(unfinished, b"", 0o600)
        tools.change(*_TAR, "--extract", f"--file={archive}", "--same-permissions", "-C", self.point)
        sync_disks()
        files.remove(unfinished)
        sync_disks()
        return True

    def _check_room(self, folder: Path) -> None:
        size = sum(_size_on_disk(path) for path in self._paths())
        room = int(shutil.disk_usage(folder).free * _USABLE_SHARE_OF_FREE_SPACE)
        if size > room:
            message = f"they take {size // _MEBIBYTE} MiB, and the root volume can spare {room // _MEBIBYTE} MiB"
            raise AgentError("step_failed", message, f"enlarge the root volume, {HINT}")

    def _left_out(self) -> list[str]:
        return [os.path.join(self.point, "lost+found"), *self.swap_files]

    def _paths(self) -> Iterator[str]:
        left_out = self._left_out()
        for folder, subfolders, names in os.walk(self.point):
            # Another filesystem may be mounted below the store, as a container's is.
            subfolders[:] = [name for name in subfolders if not _is_outside(os.path.join(folder, name), left_out)]
            for name in (*names, *subfolders):
                path = os.path.join(folder, name)
                if path not in left_out and path not in self.directories:
                    yield path


def _is_outside(folder: str, left_out: Collection[str]) -> bool:
    return folder in left_out or os.path.ismount(folder)


def _size_on_disk(path: str) -> int:
    try:
        return os.lstat(path).st_blocks * _BLOCK_BYTES
    except FileNotFoundError:
        return 0
