"""What a config can know about the machine."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path

HOST_FACTS = ("os", "os_version", "os_like", "arch", "machine", "cpus", "memory_mb", "name")


def host_facts() -> dict[str, object]:
    release = {}
    with contextlib.suppress(OSError):
        lines = Path("/etc/os-release").read_text(errors="replace").splitlines()
        release = {key: value.strip("\"'") for key, _, value in (line.partition("=") for line in lines)}
    system = os.uname()
    return {
        "os": release.get("ID", system.sysname.lower()),
        "os_version": release.get("VERSION_ID", ""),
        "os_like": release.get("ID_LIKE", "").split(),
        "arch": {"x86_64": "amd64", "aarch64": "arm64"}.get(system.machine, system.machine),
        "machine": system.machine,
        "cpus": os.cpu_count() or 1,
        "memory_mb": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20,
        "name": system.nodename,
    }


def typed_fact(name: str, text: str) -> object:
    """One that a flag gave. Raises ValueError."""
    return int(text) if name in ("cpus", "memory_mb", "seconds_left") else text.split() if name == "os_like" else text


def uptime() -> float:
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))
