"""Stores the flags that `install` was given for every launch from the image."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from pathlib import Path

from agent.host import files
from agent.host.durable import write_file
from agent.host.layout import Layout
from agent.promise.record import Reason
from agent.state.formats import DAMAGE, encoded
from agent.state.request import Listening, Request


def save_image_flags(
    layout: Layout, *, ready: Sequence[str], ignore: Sequence[str], on_failure: str, evidence: str
) -> None:
    """A flag that is given takes the place of its earlier values. The others stay as they are."""
    if not (ready or ignore or on_failure or evidence):
        return

    path = _path(layout)
    try:
        earlier = _read(path)
    except DAMAGE:
        earlier = Request()

    flags = {
        "ready": ready or earlier.ready,
        "ignore": ignore or earlier.ignore,
        "on_failure": on_failure or earlier.flags.on_failure,
        "evidence": evidence or earlier.flags.evidence,
    }
    write_file(path, encoded(flags), 0o600)


def set_report_only(layout: Layout, is_on: bool) -> None:
    """This flag is an empty file of its own, so that damage to the others cannot turn a report into a removal."""
    path = _report_only_path(layout)
    if is_on:
        write_file(path, b"")
    else:
        files.remove(path)


def is_report_only(layout: Layout) -> bool:
    return os.path.exists(_report_only_path(layout))


def with_image_flags(request: Request, layout: Layout) -> Request:
    """Add the image's flags to a launch's request."""
    if is_report_only(layout):
        request = request.as_report()

    path = _path(layout)
    try:
        return request.over(_read(path))
    except (OSError, *DAMAGE):
        # The run must fail: without the flags it could pass a host that `--ready` would have failed.
        unreadable = Reason("config_invalid", f"{path} cannot be read", "delete it, and run `install` again")
        return request._replace(refusal=request.refusal or unreadable)


def _read(path: Path) -> Request:
    if not path.exists():
        return Request()

    saved = json.loads(path.read_bytes())
    return Request(
        flags=Listening(on_failure=saved["on_failure"], evidence=saved.get("evidence", "")),
        ready=list(saved["ready"]),
        ignore=list(saved["ignore"]),
    )


def _path(layout: Layout) -> Path:
    return layout.settings / "flags.json"


def _report_only_path(layout: Layout) -> Path:
    return layout.settings / "report-only"
