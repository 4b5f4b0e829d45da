"""Does `install --cfn-helpers`: makes the links by which templates call the helpers, and cfn-hup's unit."""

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
# In /etc, this would hide the unit of that name which many templates write to /lib.
UNIT = Path("/usr/lib/systemd/system/cfn-hup.service")


def install_helpers(layout: Layout, names: Iterable[str]) -> Iterator[str]:
    """Yield a line for each thing that was done or left alone."""
    program = _find_program()
    for name in names:
        for directory in DIRECTORIES:
            yield from _install_link(layout.root / directory / name, program)

    if not layout.moved:
        yield from _install_unit()


def _install_link(link: Path, program: Path) -> Iterator[str]:
    old_target = os.readlink(link) if link.is_symlink() else ""
    if old_target == str(program):
        return
    if not old_target and link.exists():
        yield f"warning: {link} is a real file, and was left: remove it and install again, or calls go to it"
        return

    make_directories(link.parent)
    link.unlink(missing_ok=True)
    link.symlink_to(program)
    sync_path(link.parent)

    if old_target:
        yield f"linked {link}, which led to {old_target}"
    else:
        yield f"linked {link}"


def _install_unit() -> Iterator[str]:
    text = systemd.shipped_unit(UNIT.name)
    old_text = UNIT.read_bytes() if UNIT.is_file() else b""
    if os.path.lexists(UNIT) and b"Description=bootstrap-agent:" not in old_text:
        yield f"warning: {UNIT} is not the agent's, and was left"
    elif old_text != text:
        write_file(UNIT, text)
        if systemd.is_running():
            systemd.systemctl("daemon-reload")
        yield f"wrote {UNIT}"


def _find_program() -> Path:
    """The path must outlast an upgrade, so no link on the way to it is followed."""
    beside_python = Path(sys.executable).with_name("bootstrap-agent")
    as_called = Path(os.path.abspath(sys.argv[0]))
    for path in (beside_python, as_called):
        if path.name == "bootstrap-agent" and path.is_file():
            return path
    raise AgentError("os_error", "cannot find the bootstrap-agent program to link to", "call it by that name")
