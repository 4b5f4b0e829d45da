"""The `link` step."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from agent.host import files
from agent.host.durable import make_directories, scratch_name, sync_path
from agent.steps.action import Action, Context, failure
from agent.steps.options import LINE, PATH, option


@dataclass(frozen=True)
class Link(Action):
    """Makes or swaps a symbolic link, atomically. It never replaces a real file or directory."""

    local = True

    link: str = option(PATH, "The link's own path.")
    to: str = option(LINE, "What it points to. This may be relative, and need not exist.")

    def apply(self, context: Context) -> bool:
        # Only the directory is resolved, as the link itself must not be followed.
        link = Path(self.link)
        path = files.resolve(link.parent) / link.name
        if path.is_symlink():
            if os.readlink(path) == self.to:
                return False
        elif path.exists():
            what = "directory" if path.is_dir() else "file"
            raise failure(f"{path} is a real {what}, not a link", "move it away in an earlier step")

        make_directories(path.parent)
        with scratch_name(path.parent, str(path)) as scratch:
            scratch.unlink(missing_ok=True)
            os.symlink(self.to, scratch)
            scratch.replace(path)
        sync_path(path.parent)
        return True
