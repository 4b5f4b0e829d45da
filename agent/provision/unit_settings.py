"""Finds a running unit whose settings changed after it read them.

The files' own change times tell, so it does not matter which kind of step made the change.
"""

from __future__ import annotations

import glob
import os
import pwd
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from agent.host.identity import stat_of
from agent.provision import jobs, units
from agent.provision.tools import Tools
from agent.provision.units import Unit

# Many packages put a file in each of these directories of /etc, so only that file is a package's own.
_SHARED = re.compile(
    r"alternatives|apparmor\.d|apt|bash_completion\.d|cron\..*|dbus-1|default|dhcp|dnf|firewalld|init|init\.d"
    r"|insserv\.conf\.d|kernel|ld\.so\.conf\.d|logcheck|logrotate\.d|modprobe\.d|modules-load\.d|network|NetworkManager"
    r"|pam\.d|pki|polkit-1|ppp|profile\.d|rc\.d|rsyslog\.d|security|selinux|ssl|sudoers\.d|sv|sysconfig|sysctl\.d"
    r"|systemd|tmpfiles\.d|udev|ufw|update-motd\.d|X11|xdg|yum\.repos\.d"
)
_GROUP_FILE = "/etc/group"
_ENVIRONMENT_FILE = re.compile(r"(?:^| )(/.*?) \(ignore_errors=\w+\)")


class Stale(NamedTuple):
    unit: Unit
    path: str  # This is one of its files that has changed.


def stale_units(tools: Tools, name: str, since: float) -> list[Stale]:
    """Find the units that started before one of their files changed. No change before `since`, a wall time, counts."""
    stale = []
    for unit in _units_behind(tools, name):
        if not unit.is_up or not unit.Id.endswith((".service", ".socket")):
            continue
        path = _changed_after(tools, unit, max(since, _started_at(unit)))
        if path:
            stale.append(Stale(unit, path))
    return stale


def _units_behind(tools: Tools, name: str) -> list[Unit]:
    """A oneshot may only stand for its parts, as Debian's postgresql.service does for each cluster."""
    unit = units.read_unit(tools, name)
    parts = jobs.names_in(unit.ConsistsOf)
    if unit.Type == "oneshot" and parts:
        return [units.read_unit(tools, part) for part in parts]
    return [unit]


def _started_at(unit: Unit) -> float:
    """Return a wall time. The kernel's count is preferred, as systemd's stands still during a hibernation."""
    main = stat_of(int(unit.MainPID or 0))
    if main is None:
        return time.time() - unit.seconds_up
    after_boot = int(main.started) / os.sysconf("SC_CLK_TCK")
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - after_boot
    return time.time() - age


def _changed_after(tools: Tools, unit: Unit, moment: float) -> str:
    """Name a path of the unit's settings that changed after the moment, or return "".

    A directory changes when a file is added or removed. It is named only if no file has changed.
    """
    if _changed_at(_GROUP_FILE) > moment and _lacks_a_group(unit):
        return _GROUP_FILE

    tops = dict.fromkeys([*_unit_files(unit), *_named_after(unit), *_package_settings(tools, unit)])
    changed_directories = []
    for top in tops:
        for path in _tree(top):
            tools.deadline.check()
            if _changed_at(path) <= moment:
                continue
            if not os.path.isdir(path):
                return path
            changed_directories.append(path)
    return changed_directories[0] if changed_directories else ""


def _lacks_a_group(unit: Unit) -> bool:
    """Tell whether its user is in a group that its process is not in. A process gets groups only as it starts."""
    try:
        user = pwd.getpwnam(unit.User)
        status = Path("/proc", unit.MainPID, "status").read_text(errors="replace")
    except (KeyError, OSError):
        return False

    from_groups_on = status.partition("\nGroups:")[2]
    listed = from_groups_on.partition("\n")[0]
    present = {int(group) for group in listed.split()}
    wanted = set(os.getgrouplist(user.pw_name, user.pw_gid)) - {user.pw_gid}
    return not wanted <= present


def _unit_files(unit: Unit) -> Iterator[str]:
    yield unit.SourcePath or unit.FragmentPath  # A generated unit is written again at each reload.
    yield f"/etc/systemd/system/{unit.Id}.d"
    for drop_in in jobs.names_in(unit.DropInPaths):
        if not drop_in.startswith("/run/systemd/generator"):
            yield drop_in
    for pattern in _ENVIRONMENT_FILE.findall(unit.EnvironmentFiles):
        if not pattern.startswith("/run/"):  # The unit makes such a file for itself.
            yield from glob.glob(pattern)


def _named_after(unit: Unit) -> Iterator[str]:
    for name in jobs.names_in(unit.Names):
        without_suffix = name.rpartition(".")[0]
        without_instance = without_suffix.partition("@")[0]
        stem = glob.escape(without_instance)
        for pattern in (f"/etc/{stem}*", f"/etc/default/{stem}", f"/etc/sysconfig/{stem}"):
            yield from glob.glob(pattern)


def _package_settings(tools: Tools, unit: Unit) -> Iterator[str]:
    for path in _package_files(tools, unit.SourcePath or unit.FragmentPath):
        if not path.startswith("/etc/"):
            continue
        top = Path(path).parts[2]
        if not _SHARED.fullmatch(top):
            yield f"/etc/{top}"
        elif os.path.isfile(path):
            yield path
            yield f"{path}.d"


def _package_files(tools: Tools, unit_file: str) -> list[str]:
    """List all the files of the package that brought this one, if any did."""
    if not unit_file:
        return []
    if shutil.which("dpkg-query"):
        packages = _dpkg_owners(tools, unit_file)
        if packages:
            return tools.ask("dpkg-query", "--listfiles", *packages).stdout.splitlines()
    if shutil.which("rpm"):
        return tools.ask("rpm", "--query", "--list", "--file", unit_file).stdout.splitlines()
    return []


def _dpkg_owners(tools: Tools, path: str) -> list[str]:
    # dpkg may know a file of /usr/lib by its older name, under /lib.
    pattern = "*" + path.removeprefix("/usr")
    for line in tools.ask("dpkg-query", "--search", pattern).stdout.splitlines():
        if not line.startswith(("diversion", "local diversion")):
            packages = line.partition(": ")[0]
            return packages.split(", ")
    return []


def _tree(top: str) -> Iterator[str]:
    yield top
    for directory, folders, names in os.walk(top):
        for name in (*folders, *names):
            yield os.path.join(directory, name)


def _changed_at(path: str) -> float:
    """A link to a directory is not followed: /etc/httpd has links to its logs."""
    try:
        changed_at = os.lstat(path).st_ctime
        if os.path.isfile(path):
            return max(changed_at, os.stat(path).st_ctime)
        return changed_at
    except OSError:
        return 0
