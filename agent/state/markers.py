"""The marker files, which hold the verdict of the last run that took the instance towards service."""

from __future__ import annotations

import contextlib
from pathlib import Path

from agent.host.machine import Machine
from agent.state.request import Request


def marker_paths(machine: Machine, request: Request) -> list[Path]:
    markers = [machine.layout.exit_code]
    declared = request.listening.marker
    if declared:
        markers.append(Path(declared))
    return markers


def clear_markers(machine: Machine, request: Request) -> None:
    for marker in marker_paths(machine, request):
        with contextlib.suppress(OSError):
            machine.write_marker(marker, None)
