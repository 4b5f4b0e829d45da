"""What a config can know about the machine."""

from __future__ import annotations

import os
from pathlib import Path

HOST_FACTS = ("os", "os_version", "os_like", "arch", "machine", "cpus", "memory_mb", "name")
_WHOLE_NUMBER_FACTS = ("cpus", "memory_mb", "seconds_left")
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_MEBIBYTE = 1 << 20


def host_facts() -> dict[str, object]:
    release = _read_os_release()
    system = os.uname()
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return {
        "os": release.get("ID", system.sysname.lower()),
        "os_version": release.get("VERSION_ID", ""),
        "os_like": release.get("ID_LIKE", "").split(),
        "arch": _ARCHITECTURES.get(system.machine, system.machine),
        "machine": system.machine,
        "cpus": os.cpu_count() or 1,
        "memory_mb": memory_bytes // _MEBIBYTE,
        "name": system.nodename,
    }


def typed_fact(name: str, text: str) -> object:
    """Convert the text that a flag gave for a fact to that fact's type, or raise ValueError."""
    if name in _WHOLE_NUMBER_FACTS:
        return int(text)
    if name == "os_like":
        return text.split()
    return text


def _read_os_release() -> dict[str, str]:
    try:
        text = Path("/etc/os-release").read_text(errors="replace")
    except OSError:
        return {}

    release = {}
    for line in text.splitlines():
        key, _, value = line.partition("=")
        release[key] = value.strip("\"'")
    return release
