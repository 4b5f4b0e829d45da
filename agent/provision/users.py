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
    """Tells whether anything changed."""
    if group := _group(name):
        _refuse_other_number(f'group "{name}"', "gid", group.gr_gid, gid)
        return False
    _edit(tools, "groupadd", *(["--system"] if system else []), *_flag("--gid", gid), "--", name)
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
    """Tells whether anything changed. A system user gets a home directory only if `home` names one."""
    gids = {find_group(group) for group in groups}
    listed = ",".join(groups) or None
    make_home = make_home and bool(home or not system)
    if not (user := _user(name)):
        if home and make_home:
            make_directories(Path(home).parent)
        _edit(
            tools,
            "useradd",
            *(["--system"] if system else []),
            *(["--gid", name] if _group(name) else ["--user-group"]),
            "--create-home" if make_home else "--no-create-home",
            *_flag("--home-dir", home),
            *_flag("--shell", shell or _default_shell(system)),
            *_flag("--uid", uid),
            *_flag("--groups", listed),
            *("--", name),
        )
        if make_home:
            _adopt_home(pwd.getpwnam(name))
        return True
    _refuse_other_number(f'user "{name}"', "uid", user.pw_uid, uid)
    finished = _finish_account(tools, user)
    has = set(os.getgrouplist(name, user.pw_gid))
    changes = [
        *_flag("--home", home if home != user.pw_dir else None),
        *_flag("--shell", shell if shell != user.pw_shell else None),
    ]
    if listed and (gids - has or (only_these_groups and has - gids - {user.pw_gid})):
        changes += ["--groups", listed] if only_these_groups else ["--append", "--groups", listed]
    if changes:
        _edit(tools, "usermod", *changes, "--", name)
    # Not for an account such as nobody, whose home is missing on purpose.
    if make_home and (home or user.pw_dir == f"/home/{name}") and _is_person_or_asked(user, home):
        finished |= _make_home(Path(home or user.pw_dir), user)
        finished |= _adopt_home(pwd.getpwnam(name))
    return finished or bool(changes)


def _is_person_or_asked(user: pwd.struct_passwd, home: str | None) -> bool:
    return bool(home) or not user.pw_shell.endswith(("/nologin", "/false"))


def _finish_account(tools: Tools, user: pwd.struct_passwd) -> bool:
    """useradd writes passwd, shadow and group one after another, and a power cut can come between them."""
    name, changed = user.pw_name, False
    with contextlib.suppress(FileNotFoundError, PermissionError):
        if user.pw_passwd == "x" and _is_listed(name, "passwd") and not _is_listed(name, "shadow"):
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
        status, said = tools.attempt(*argv)
        if status == 0:
            return
        if "Permission denied" in said:
            raise AgentError("step_failed", complaint(argv[0], status, said, "Permission denied"), "run as root")
        if re.search("cannot lock|try again later", said):
            raise Transient("step_failed", complaint(argv[0], status, said), "find what else is editing accounts")
        raise AgentError("step_failed", complaint(argv[0], status, said))

    tools.patiently(attempt)


def _remove_locks_of_earlier_boots() -> None:
    """After a power cut such a file is empty, or names a pid that is now another's, and is never given up."""
    booted = time.time() - uptime()
    for database in _DATABASES:
        with contextlib.suppress(OSError):
            if (lock := Path(f"/etc/{database}.lock")).stat().st_mtime < booted:
                lock.unlink()


def _refuse_other_number(what: str, kind: str, has: int, wanted: int | None) -> None:
    if wanted not in (None, has):
        raise AgentError(
            "step_failed", f"{what} exists with {kind} {has}, not {wanted}", f"use that {kind}, or another name"
        )


def _default_shell(system: bool) -> str | None:
    choices = ("/sbin/nologin", "/usr/sbin/nologin", "/bin/false") if system else ("/bin/bash",)
    return next(filter(os.path.exists, choices), None)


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
