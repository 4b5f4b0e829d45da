from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from agent.host import files
from agent.host.accounts import find_owner
from agent.host.durable import make_directories
from agent.steps.action import Action, Context
from agent.steps.options import MODE, OWNER, PATH, option


@dataclass(frozen=True)
class Directory(Action):
    """Makes a directory and its parents."""

    local = True

    directory: str = option(PATH, "The directory.")
    owner: str | None = option(OWNER, "Not of what is in it. New parents are as for `file`.", None)
    mode: int | None = option(MODE, "Of this directory alone. A new one gets 0755.", None)

    def apply(self, context: Context) -> bool:
        path, owner = files.resolve(Path(self.directory)), find_owner(self.owner)
        files.make_parents(path, owner)
        made = make_directories(path)
        fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            changed = files.set_attributes(fd, owner, self.mode) or made
        finally:
            os.close(fd)
        if context.layout.instance_store.exists():
            from agent.provision.instance_store import note_directories

            note_directories(context.layout, str(path))
        return changed
