"""The `group` step."""

from __future__ import annotations

from dataclasses import dataclass

from agent.provision import users
from agent.steps.action import Action, Context
from agent.steps.options import BOOLEAN, matching, option, whole_number

# A name cannot be only digits, which tools would take for an id.
NEW_ACCOUNT = matching(
    "name", r"(?![0-9]+$)[A-Za-z0-9_][A-Za-z0-9_.@$-]{0,31}", "a name such as app, of at most 32 characters"
)
# The largest 32-bit number is left out, as the kernel takes it for no id at all.
ACCOUNT_NUMBER = whole_number(0, 2**32 - 2)


@dataclass(frozen=True)
class Group(Action):
    """Makes a group, unless it exists."""

    takes_turns = "accounts"

    group: str = option(NEW_ACCOUNT, "The group's name.")
    system: bool = option(BOOLEAN, "Number a new group as a system group.", False)
    gid: int | None = option(ACCOUNT_NUMBER, "Its number. The step fails if the group exists with another.", None)

    def apply(self, context: Context) -> bool:
        return users.ensure_group(context.tools, self.group, system=self.system, gid=self.gid)
