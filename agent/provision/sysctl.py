"""Keeps a setting under /proc/sys for later boots. Otherwise a reboot, or a stop in a warm pool, would undo it."""

from __future__ import annotations

import os
import stat
from pathlib import Path

from agent.host import files
from agent.host.layout import Layout

_SETTINGS = "/proc/sys/"
# Early in a boot, the first would keep drivers from loading. The others belong to one instance, or to one moment.
_NEVER_KEPT = (
    "kernel/modules_disabled",
    "kernel/hostname",
    "kernel/domainname",
    "kernel/ns_last_pid",
    "fs/binfmt_misc/",
    "vm/drop_caches",
)


def setting_at(path: str) -> str:
    """Return the setting's name, such as net/ipv4/ip_forward, or "" if the path is not one that should be kept."""
    path = os.path.normpath(path)
    name = path.removeprefix(_SETTINGS)
    if name == path or name.startswith(_NEVER_KEPT):
        return ""
    return name


def keep(layout: Layout, name: str, value: bytes, *, is_secret: bool) -> None:
    """Each setting has a file of its own, which sorts last, as the step has overridden all the others."""
    # A file that cannot be read is a command to the kernel, and holds no setting.
    mode = Path(_SETTINGS, name).stat().st_mode
    is_command = not mode & stat.S_IRUSR
    if is_command:
        return

    path = layout.root / "etc/sysctl.d" / f"zz-bootstrap-agent-{name.replace('/', '.')}.conf"
    line = os.fsencode(name) + b" = " + b" ".join(value.split()) + b"\n"
    files.write(path, line, None, None, is_secret=is_secret)
