"""Makes the entries of the `groups` and `users` sections."""

from __future__ import annotations

from dataclasses import dataclass

from agent.cfn.action import InitAction
from agent.cfn.values import ID, NAMES, TEXT, derived, key
from agent.errors import AgentError
from agent.host.accounts import find_group
from agent.provision import users
from agent.steps.action import Context, failure


@dataclass(frozen=True)
class Group(InitAction):
    group: str = derived()
    gid: int | None = key(ID, None)

    def change(self, context: Context) -> bool:
        return users.ensure_group(context.tools, self.group, system=True, gid=self.gid)


@dataclass(frozen=True)
class User(InitAction):
    user: str = derived()
    uid: int | None = key(ID, None)
    groups: tuple[str, ...] = key(NAMES, ())
    homeDir: str = key(TEXT, "")

    def change(self, context: Context) -> bool:
        try:
            for group in self.groups:
                find_group(group)
        except AgentError as error:
            raise failure(error.message, "make it under groups, in this config or an earlier one") from None

        return users.ensure_user(
            context.tools,
            self.user,
            groups=self.groups,
            system=True,
            home=self.homeDir or None,
            uid=self.uid,
            make_home=False,
            only_these_groups=True,
        )
