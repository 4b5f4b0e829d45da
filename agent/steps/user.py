"""The `user` step."""

from __future__ import annotations

from dataclasses import dataclass

from agent.provision import users
from agent.steps.action import Action, Context
from agent.steps.group import ACCOUNT_NUMBER, NEW_ACCOUNT
from agent.steps.options import ACCOUNT, BOOLEAN, list_of, matching, option

_PASSWD_PATH = matching("path", "/[^:]*", "an absolute path with no colon in it")


@dataclass(frozen=True)
class User(Action):
    """Makes a user, with a group of the same name and no password, or adds to one that exists."""

    takes_turns = "accounts"

    user: str = option(NEW_ACCOUNT, "The user's name.")
    groups: tuple[str, ...] = option(list_of(ACCOUNT), "Groups to join, which must exist. None is ever left.", ())
    system: bool = option(BOOLEAN, "Make a system user: it cannot log in, and has no home unless one is given.", False)
    home: str | None = option(_PASSWD_PATH, "The home directory. It is made if missing; files are not moved.", None)
    shell: str | None = option(_PASSWD_PATH, "The login shell. A new user gets bash, a system user nologin.", None)
    uid: int | None = option(ACCOUNT_NUMBER, "Its number. The step fails if the user exists with another.", None)

    def apply(self, context: Context) -> bool:
        return users.ensure_user(
            context.tools,
            self.user,
            groups=self.groups,
            system=self.system,
            home=self.home,
            shell=self.shell,
            uid=self.uid,
        )
