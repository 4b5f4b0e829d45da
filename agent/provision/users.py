"""Makes users and groups, with the shadow tools."""

from __future__ import annotations

import contextlib
import grp
import os
import pwd
import re
import time
from collections.abc import Sequence
from pathlib import Path

from agent.errors import AgentError, Transient
from agent.host.accounts import find_group
from agent.host.durable import make_directories, sync_path
from agent.host.identity import uptime
from agent.provision import fstab, mount_points, mounts
from agent.provision.tools import Tools, complaint

_DATABASES = ("passwd", "shadow", "group", "gshadow", "subuid", "subgid")


def ensure_group(tools: Tools, name: str, *, system: bool = False, gid: int | None = None) -> bool:
    """Make the group if it is missing, and tell whether anything changed."""
    if group := _group(name):
        _refuse_other_number(f'group "{name}"', "gid", group.gr_gid, gid)
        return False

    options = ["--system"] if system else []
    options += _flag("--gid", gid)
    _edit(tools, "groupadd", *options, "--", name)
    return True


def ensure_user(
    tools: Tools,
    name: str,
    *,
    groups: Sequence[str] = (),
    system: bool = False,
    home: str | None = None,
    shell: str | None = None,
    uid: int | None = None,
    make_home: bool = True,
    only_these_groups: bool = False,
) -> bool:
    """Make or update the user, and tell whether anything changed.

    A system user gets a home directory only if `home` names one.
    """
    gids = {find_group(group) for group in groups}
    if system and not home:
        make_home = False

    user = _user(name)
    if not user:
        _add_user(tools, name, groups=groups, system=system, home=home, shell=shell, uid=uid, make_home=make_home)
        return True

    _refuse_other_number(f'user "{name}"', "uid", user.pw_uid, uid)
    changed = _finish_account(tools, user)

    options = []
    if home != user.pw_dir:
        options += _flag("--home", home)
    if shell != user.pw_shell:
        options += _flag("--shell", shell)
    if groups and _needs_other_groups(name, user.pw_gid, gids, only_these_groups):
        if not only_these_groups:
            options.append("--append")
        options += ["--groups", ",".join(groups)]
    if options:
        _edit(tools, "usermod", *options, "--", name)
        changed = True

    if make_home and (home or _has_ordinary_home(name, user)):
        changed |= _make_home(Path(home or user.pw_dir), user)
        changed |= _adopt_home(pwd.getpwnam(name))
    return changed


def _add_user(
    tools: Tools,
    name: str,
    *,
    groups: Sequence[str],
    system: bool,
    home: str | None,
    shell: str | None,
    uid: int | None,
    make_home: bool,
) -> None:
    if home and make_home:
        make_directories(Path(home).parent)

    options = ["--system"] if system else []
    if _group(name):
        options += ["--gid", name]
    else:
        options.append("--user-group")
    options.append("--create-home" if make_home else "--no-create-home")
    options += _flag("--home-dir", home)
    options += _flag("--shell", shell or _default_shell(system))
    options += _flag("--uid", uid)
    if groups:
        options += ["--groups", ",".join(groups)]
    _edit(tools, "useradd", *options, "--", name)

    if make_home:
        _adopt_home(pwd.getpwnam(name))


def _needs_other_groups(name: str, primary_gid: int, wanted: set[int], only_these_groups: bool) -> bool:
    present = set(os.getgrouplist(name, primary_gid))
    if wanted - present:
        return True
    extra = present - wanted - {primary_gid}
    return only_these_groups and bool(extra)


def _has_ordinary_home(name: str, user: pwd.struct_passwd) -> bool:
    """This is false for an account such as nobody, whose home is missing on purpose."""
    can_log_in = not user.pw_shell.endswith(("/nologin", "/false"))
    return can_log_in and user.pw_dir == f"/home/{name}"


def _finish_account(tools: Tools, user: pwd.struct_passwd) -> bool:
    """useradd writes passwd, shadow and group one after another, and a power cut can come between them."""
    name = user.pw_name
    changed = False
    with contextlib.suppress(FileNotFoundError, PermissionError):
        expects_shadow_line = user.pw_passwd == "x" and _is_listed(name, "passwd")
        if expects_shadow_line and not _is_listed(name, "shadow"):
            _edit(tools, "pwconv")
            changed = True

    try:
        grp.getgrgid(user.pw_gid)
    except KeyError:
        if _is_listed(name, "passwd") and not _group(name):
            changed = ensure_group(tools, name, gid=user.pw_gid)
    return changed


def _make_home(home: Path, user: pwd.struct_passwd) -> bool:
    if os.path.lexists(home):
        return False
    make_directories(home.parent)
    home.mkdir(0o700)
    os.chown(home, user.pw_uid, user.pw_gid, follow_symlinks=False)
    sync_path(home.parent)
    return True


def _adopt_home(user: pwd.struct_passwd) -> bool:
    """useradd leaves a home that a `mount` step made to root. Other empty ones, as /var/empty, must stay root's."""
    home = user.pw_dir
    if user.pw_uid == 0 or not fstab.mounted_at(home) or mounts.is_remote(home):
        return False
    if not mount_points.is_untouched(home):
        return False
    os.chown(home, user.pw_uid, user.pw_gid, follow_symlinks=False)
    sync_path(Path(home))
    return True


def _edit(tools: Tools, *argv: str) -> None:
    def attempt() -> None:
        _remove_locks_of_earlier_boots()
        status, output = tools.attempt(*argv)
        if status == 0:
            return
        if "Permission denied" in output:
            raise AgentError("step_failed", complaint(argv[0], status, output, "Permission denied"), "run as root")
        if re.search("cannot lock|try again later", output):
            raise Transient("step_failed", complaint(argv[0], status, output), "find what else is editing accounts")
        raise AgentError("step_failed", complaint(argv[0], status, output))

    tools.patiently(attempt)


def _remove_locks_of_earlier_boots() -> None:
    """After a power cut such a file is empty, or names a pid that is now another's, and is never given up."""
    booted = time.time() - uptime()
    for database in _DATABASES:
        lock = Path(f"/etc/{database}.lock")
        with contextlib.suppress(OSError):
            if lock.stat().st_mtime < booted:
                lock.unlink()


def _refuse_other_number(account: str, kind: str, actual: int, wanted: int | None) -> None:
    if wanted is not None and wanted != actual:
        message = f"{account} exists with {kind} {actual}, not {wanted}"
        raise AgentError("step_failed", message, f"use that {kind}, or another name")


def _default_shell(system: bool) -> str | None:
    shells = ["/sbin/nologin", "/usr/sbin/nologin", "/bin/false"] if system else ["/bin/bash"]
    for shell in shells:
        if os.path.exists(shell):
            return shell
    return None


def _flag(flag: str, value: object) -> list[str]:
    return [] if value is None else [flag, str(value)]


def _is_listed(name: str, database: str) -> bool:
    return f"\n{name}:".encode() in b"\n" + Path("/etc", database).read_bytes()


def _user(name: str) -> pwd.struct_passwd | None:
    with contextlib.suppress(KeyError):
        return pwd.getpwnam(name)
    return None


def _group(name: str) -> grp.struct_group | None:
    with contextlib.suppress(KeyError):
        return grp.getgrnam(name)
    return None
