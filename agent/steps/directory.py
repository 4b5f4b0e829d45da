"""The `directory` step."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agent.deadline import Deadline
from agent.host import files
from agent.host.accounts import find_owner
from agent.host.durable import make_directories
from agent.provision.instance_store import note_directories
from agent.steps.action import Action, Context
from agent.steps.options import BOOLEAN, MODE, OWNER, PATH, option

_ANY_ID = -1  # To chown, this means that the user or the group is to stay as it is.


@dataclass(frozen=True)
class Directory(Action):
    """Makes a directory and its parents."""

    local = True

    directory: str = option(PATH, "The directory.")
    owner: str | None = option(
        OWNER, "Of this directory alone, unless `recursive`. New parents are as for `file`.", None
    )
    mode: int | None = option(MODE, "Of this directory alone. A new one gets 0755.", None)
    recursive: bool = option(BOOLEAN, "Give all that is in it to the owner too. No link is followed.", False)

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        if given.get("recursive") is True and "owner" not in given:
            yield "recursive", "needs an owner: the mode is never set on what is in it"

    def apply(self, context: Context) -> bool:
        path = files.resolve(Path(self.directory))
        owner = find_owner(self.owner)
        files.make_parents(path, owner)
        was_made = make_directories(path)

        fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            have_attributes_changed = files.set_attributes(fd, owner, self.mode)
            have_contents_changed = False
            if self.recursive and owner:
                have_contents_changed = _chown_contents(fd, owner, context.deadline)
        finally:
            os.close(fd)

        if have_contents_changed:
            context.ran_command = True  # This has the disks synced before the step counts as finished.
        if context.layout.instance_store.exists():
            note_directories(context.layout, str(path))
        return was_made or have_attributes_changed or have_contents_changed


def _chown_contents(top_fd: int, owner: tuple[int, int], deadline: Deadline) -> bool:
    """Walk by open directories, so that one that is swapped for a link meanwhile leads nowhere."""
    changed = False
    for _, directory_names, file_names, fd in os.fwalk(dir_fd=top_fd, onerror=_raise_unless_gone):
        deadline.check()
        for name in directory_names + file_names:
            with contextlib.suppress(FileNotFoundError):
                status = os.stat(name, dir_fd=fd, follow_symlinks=False)
                if not _is_owned_by(status, owner):
                    os.chown(name, *owner, dir_fd=fd, follow_symlinks=False)
                    changed = True
    return changed


def _is_owned_by(status: os.stat_result, owner: tuple[int, int]) -> bool:
    uid, gid = owner
    return uid in (_ANY_ID, status.st_uid) and gid in (_ANY_ID, status.st_gid)


def _raise_unless_gone(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error
