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
from agent.steps.action import Action, Context
from agent.steps.options import BOOLEAN, MODE, OWNER, PATH, option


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
        path, owner = files.resolve(Path(self.directory)), find_owner(self.owner)
        files.make_parents(path, owner)
        made = make_directories(path)
        fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            changed = files.set_attributes(fd, owner, self.mode) or made
            if self.recursive and owner and _give_contents(fd, owner, context.deadline):
                changed = context.ran_command = True  # so that the disks are synced
        finally:
            os.close(fd)
        if context.layout.instance_store.exists():
            from agent.provision.instance_store import note_directories

            note_directories(context.layout, str(path))
        return changed


def _give_contents(top: int, owner: tuple[int, int], deadline: Deadline) -> bool:
    """By open directories, so that one that is swapped for a link meanwhile leads nowhere."""

    def refuse(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):
            raise error

    changed = False
    for _, folders, names, fd in os.fwalk(dir_fd=top, onerror=refuse):
        deadline.check()
        for name in (*folders, *names):
            with contextlib.suppress(FileNotFoundError):
                found = os.stat(name, dir_fd=fd, follow_symlinks=False)
                if any(wanted not in (-1, has) for wanted, has in zip(owner, (found.st_uid, found.st_gid))):
                    os.chown(name, *owner, dir_fd=fd, follow_symlinks=False)
                    changed = True
    return changed
