"""Users and groups by name or number. Nothing is cached, as an earlier step may have made them."""

from __future__ import annotations

import grp
import pwd

from agent.errors import AgentError


def find_user(name: str) -> pwd.struct_passwd:
    try:
        return pwd.getpwuid(int(name)) if name.isdecimal() else pwd.getpwnam(name)
    except (KeyError, OverflowError):
        raise AgentError(
            "step_failed", f'there is no user "{name}"', f"add a step before this one: - user: {name}"
        ) from None


def find_group(name: str) -> int:
    try:
        return int(name) if name.isdecimal() else grp.getgrnam(name).gr_gid
    except KeyError:
        raise AgentError(
            "step_failed", f'there is no group "{name}"', f"add a step before this one: - group: {name}"
        ) from None


def find_owner(owner: str | None) -> tuple[int, int] | None:
    """`user`, `user:group` or `:group` as chown takes them; -1 leaves that half alone."""
    if not owner:
        return None
    user, _, group = owner.partition(":")
    uid = -1 if not user else int(user) if user.isdecimal() else find_user(user).pw_uid
    return uid, find_group(group) if group else -1
