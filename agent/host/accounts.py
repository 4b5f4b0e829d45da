"""Finds users and groups by name or number. Nothing is cached, as an earlier step may have made them."""

from __future__ import annotations

import grp
import pwd

from agent.errors import AgentError

UNCHANGED_ID = -1  # For this, chown leaves the user or the group as it is.


def find_user(name: str) -> pwd.struct_passwd:
    try:
        if name.isdecimal():
            return pwd.getpwuid(int(name))
        return pwd.getpwnam(name)
    except (KeyError, OverflowError):
        hint = f"add a step before this one: - user: {name}"
        raise AgentError("step_failed", f'there is no user "{name}"', hint) from None


def find_group(name: str) -> int:
    if name.isdecimal():
        return int(name)

    try:
        return grp.getgrnam(name).gr_gid
    except KeyError:
        hint = f"add a step before this one: - group: {name}"
        raise AgentError("step_failed", f'there is no group "{name}"', hint) from None


def find_owner(owner: str | None) -> tuple[int, int] | None:
    """Turn `user`, `user:group` or `:group` into the two numbers that chown takes."""
    if not owner:
        return None

    user, _, group = owner.partition(":")
    uid = _find_uid(user) if user else UNCHANGED_ID
    gid = find_group(group) if group else UNCHANGED_ID
    return uid, gid


def _find_uid(user: str) -> int:
    """A number needs no account, as files may belong to a container's user."""
    if user.isdecimal():
        return int(user)
    return find_user(user).pw_uid
