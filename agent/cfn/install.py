"""`install --cfn-helpers`: the links by which templates call the helpers, and cfn-hup's unit."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from agent.errors import AgentError
from agent.host import systemd
from agent.host.durable import make_directories, sync_path, write_file
from agent.host.layout import Layout

DIRECTORIES = ("opt/aws/bin", "usr/local/bin")
# Not in /etc, where it would hide the unit of that name which many templates write to /lib.
UNIT = Path("/usr/lib/systemd/system/cfn-hup.service")


def install_helpers(layout: Layout, names: Iterable[str]) -> Iterator[str]:
    """Yields what was done, and what was left alone."""
    program = _program()
    for link in (layout.root / directory / name for name in names for directory in DIRECTORIES):
        before = os.readlink(link) if link.is_symlink() else ""
        if not before and link.exists():
            yield f"warning: {link} is a real file, and was left: remove it and install again, or calls go to it"
        elif before != str(program):
            make_directories(link.parent)
            link.unlink(missing_ok=True)
            link.symlink_to(program)
            sync_path(link.parent)
            yield f"linked {link}" + (f", which led to {before}" if before else "")
    if not layout.moved:
        yield from _install_unit()


def _install_unit() -> Iterator[str]:
    text = systemd.shipped_unit(UNIT.name)
    old = UNIT.read_bytes() if UNIT.is_file() else b""
    if os.path.lexists(UNIT) and b"Description=bootstrap-agent:" not in old:
        yield f"warning: {UNIT} is not the agent's, and was left"
    elif old != text:
        write_file(UNIT, text)
        if systemd.is_running():
            systemd.systemctl("daemon-reload")
        yield f"wrote {UNIT}"


def _program() -> Path:
    """By a name that outlasts an upgrade, so no link on the way to it is followed."""
    for path in (Path(sys.executable).with_name("bootstrap-agent"), Path(os.path.abspath(sys.argv[0]))):
        if path.name == "bootstrap-agent" and path.is_file():
            return path
    raise AgentError("os_error", "cannot find the bootstrap-agent program to link to", "call it by that name")
