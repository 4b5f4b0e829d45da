"""The flags that `install` was given for every launch from the image."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

from agent.host.durable import write_file
from agent.host.layout import Layout
from agent.promise.record import Reason
from agent.state.formats import DAMAGE, encoded
from agent.state.request import Listening, Request


def save_image_flags(layout: Layout, *, ready: Sequence[str], ignore: Sequence[str], on_failure: str) -> None:
    """A flag that is given takes the place of its earlier values. The others stay as they are."""
    given = {"ready": ready, "ignore": ignore, "on_failure": on_failure}
    if not any(given.values()):
        return
    try:
        flags = _read(_path(layout))
    except DAMAGE:
        flags = Request()
    earlier = {"ready": flags.ready, "ignore": flags.ignore, "on_failure": flags.flags.on_failure}
    write_file(_path(layout), encoded({name: given[name] or earlier[name] for name in given}), 0o600)


def with_image_flags(request: Request, layout: Layout) -> Request:
    """To go on without them could pass a host that `--ready` would have failed."""
    path = _path(layout)
    try:
        return request.over(_read(path))
    except (OSError, *DAMAGE):
        unreadable = Reason("config_invalid", f"{path} cannot be read", "delete it, and run `install` again")
        return request._replace(refusal=request.refusal or unreadable)


def _read(path: Path) -> Request:
    if not path.exists():
        return Request()
    saved = json.loads(path.read_bytes())
    flags = Listening(on_failure=saved["on_failure"])
    return Request(flags=flags, ready=list(saved["ready"]), ignore=list(saved["ignore"]))


def _path(layout: Layout) -> Path:
    return layout.settings / "flags.json"
