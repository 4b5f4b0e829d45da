from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from agent.host import files
from agent.host.accounts import find_owner
from agent.steps.action import Action, Context
from agent.steps.options import MODE, OWNER, PATH, TEXT, option


@dataclass(frozen=True)
class File(Action):
    """Writes a file atomically, making its parents. A link at the path is written through.

    A file under `/proc` or `/sys`, or one that is bind-mounted, is written in place.
    """

    local = True

    file: str = option(PATH, "The file.")
    content: str = option(TEXT, "Its text, exactly.")
    owner: str | None = option(
        OWNER, "An existing file keeps its own. New parents get it too, inside a directory of that user's.", None
    )
    mode: int | None = option(
        MODE, "An existing file keeps its own. A new one gets 0644, or 0600 if it holds a secret.", None
    )

    def apply(self, context: Context) -> bool:
        new_mode = 0o600 if "content" in context.secret_options else 0o644
        data = self.content.encode("utf-8", "surrogateescape")
        return files.write(Path(self.file), data, find_owner(self.owner), self.mode, new_mode)
