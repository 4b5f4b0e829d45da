"""What a config can know about the machine, and what the agent knows about how it was started."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path

from agent.host.layout import Layout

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


def uptime() -> float:
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


def why_not_a_launch(layout: Layout) -> str:
    """A sign that a person or a tool started this run on a live host, or nothing."""
    if any(map(os.isatty, (0, 1, 2))) or _has_controlling_terminal():
        return "it was started from a terminal"
    # With a moved root and another IMDS, this machine's own cloud-init says nothing about the instance.
    simulated = layout.moved and "AWS_EC2_METADATA_SERVICE_ENDPOINT" in os.environ
    roots = [layout.root] if simulated else [layout.root, Path("/")]
    if any(os.path.lexists(root / "run/cloud-init/result.json") for root in roots):
        return "it began after cloud-init had finished"
    return ""


def _has_controlling_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NOCTTY | os.O_NONBLOCK))
    except OSError:
        return False
    return True
