"""The `file` step."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from agent.host import files
from agent.host.accounts import find_owner
from agent.promise.phases import LAUNCH, RERUN
from agent.provision import sysctl
from agent.steps.action import Action, Context
from agent.steps.options import MODE, OWNER, PATH, TEXT, option

SECRET_FILE_NOTE = b"it holds a secret and has no mode: a new file gets 0600, and an existing one is closed to others\n"


@dataclass(frozen=True)
class File(Action):
    """Writes a file atomically, making its parents. A link at the path is written through.

    A file under `/proc` or `/sys`, or one that is bind-mounted, is written in place.
    A setting under `/proc/sys` that the launch makes is kept for later boots.
    """

    local = True

    file: str = option(PATH, "The file.")
    content: str = option(TEXT, "Its text, exactly.")
    owner: str | None = option(
        OWNER, "An existing file keeps its own. New parents get it too, inside a directory of that user's.", None
    )
    mode: int | None = option(
        MODE,
        "A new file gets 0644, and an existing one keeps its own. "
        "With a secret, a new one gets 0600, and an existing one is closed to all but its owner and group.",
        None,
    )

    def apply(self, context: Context) -> bool:
        is_secret = "content" in context.secret_options
        data = self.content.encode("utf-8", "surrogateescape")
        changed = files.write(Path(self.file), data, find_owner(self.owner), self.mode, is_secret=is_secret)

        setting = self._sysctl_to_keep(context)
        if setting:
            sysctl.keep(context.layout, setting, data, is_secret=is_secret)
        return changed

    def rehearse(self, context: Context) -> None:
        if self.mode is None and "content" in context.secret_options:
            context.output(SECRET_FILE_NOTE)
        if self._sysctl_to_keep(context):
            context.output(b"it is also kept in /etc/sysctl.d, for later boots\n")

    def _sysctl_to_keep(self, context: Context) -> str:
        """Return the name of the kernel setting that later boots should get too, if this file is one.

        What a phase after the launch sets, such as a drain, is for that boot alone.
        """
        if context.launch and context.launch.record.phase in (LAUNCH, RERUN):
            return sysctl.setting_at(self.file)
        return ""
