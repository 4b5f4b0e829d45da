"""The instance store is blank after a stop. This remembers what steps built on it, and builds that again.

The recipe holds values that are already worked out, so a boot can follow it before there is a network.
"""

from __future__ import annotations

import contextlib
import json
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agent.errors import AgentError, Missing, Transient
from agent.host import files, selinux
from agent.host.durable import make_directories, write_file
from agent.host.layout import Layout
from agent.host.locks import Lock
from agent.provision import devices, fstab, mounts, swap
from agent.provision.mounts import INSTANCE_STORE, Wanted
from agent.provision.tools import Tools

DISKS_SECONDS = 20
_AS_MADE = [0, 0, 0o755]

# Each part, in the order of building, under "mount PATH", "swap PATH" or "directory PATH".
Recipe = dict[str, dict[str, Any]]


def mount(tools: Tools, wanted: Wanted) -> bool:
    """As `mounts.mount`, and remembered if it rests on the instance store."""
    point, kind = _real(wanted.point), mounts.kind_of(wanted.source)
    with _recipe(tools.layout) as recipe:
        source = [_real(wanted.source)] if kind == "bind" else []
        local = kind != "share" and not any(map(mounts.is_remote, source))
        rebuilt = kind == INSTANCE_STORE or (local and _is_on_it(recipe, os.path.dirname(point), *source))
        if _is_on_it(recipe, *source):  # a new store has no directories, so `optional` would always skip
            wanted = wanted._replace(optional=False)
    changed = mounts.mount(tools, wanted, rebuilt=rebuilt)
    with _recipe(tools.layout) as recipe:
        if rebuilt:
            for path in (*source, os.path.dirname(point)):
                _add_directory(recipe, path)
            disks = len(devices.instance_store()) if kind == INSTANCE_STORE else 0
            recipe[f"mount {point}"] = {"wanted": wanted._replace(point=point)._asdict(), "disks": disks}
            _add_directory(recipe, point)
        else:
            recipe.pop(f"mount {point}", None)
    return changed


def swap_in_file(tools: Tools, name: str, size: int | None) -> bool:
    """As `swap.in_file`, and remembered if it lies on the instance store."""
    path = _real(name)
    with _recipe(tools.layout) as recipe:
        rebuilt = _is_on_it(recipe, path)
    changed = swap.in_file(tools, path, size, rebuilt=rebuilt)
    if rebuilt:
        with _recipe(tools.layout) as recipe:
            _add_directory(recipe, os.path.dirname(path))
            recipe[f"swap {path}"] = {"size": os.path.getsize(path)}
    return changed


def note_directories(layout: Layout, *paths: str) -> None:
    """Remember those that are on the instance store, and the present owner, mode and label of all those known."""
    with _recipe(layout) as recipe:
        known = [key.partition(" ")[2] for key in recipe if key.startswith("directory ")]
        for path in (*known, *paths):
            _add_directory(recipe, path)


def rebuild(tools: Tools) -> bool:
    """Tells whether anything had to be done. Data that is still there, as after a reboot, is kept."""
    changed = False
    with _recipe(tools.layout, tools) as recipe:
        for key, part in recipe.items():
            kind, _, path = key.partition(" ")
            if kind == "directory":
                changed |= _restore_directory(Path(path), part["attributes"])
                changed |= _restore_label(Path(path), part.get("label", ""))
            elif kind == "swap":
                changed |= swap.in_file(tools, path, part["size"], rebuilt=True)
            else:
                _wait_for_disks(tools, part["disks"])
                try:
                    changed |= mounts.mount(tools, Wanted(**part["wanted"]), rebuilt=True, is_rebuilding=True)
                except Missing as absent:  # optional: what follows is built on the root disk, as at a launch
                    tools.output(f"skipped {path}: {absent.message}\n".encode())
    return changed


def _wait_for_disks(tools: Tools, count: int) -> None:
    """The kernel finds them one by one. If fewer come, the instance's type was changed while it was stopped."""

    def look() -> None:
        if len(devices.instance_store()) < count:
            raise Transient("step_failed", f"waiting for {count} local disks")

    with contextlib.suppress(Transient):
        tools.patiently(look, DISKS_SECONDS, longest=0.5)


def _add_directory(recipe: Recipe, path: str) -> None:
    for folder in map(str, (*reversed(Path(path).parents), path)):
        if _is_on_it(recipe, folder) and os.path.isdir(folder):
            recipe[f"directory {folder}"] = {
                "attributes": _attributes(os.lstat(folder)),
                "label": selinux.label_of(Path(folder)),
            }


def _restore_directory(path: Path, attributes: list[int]) -> bool:
    """One that has an owner or a mode of its own has survived, and is left as it is."""
    path = files.resolve(path)
    made = make_directories(path)
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        uid, gid, mode = attributes
        is_new = made or _attributes(os.fstat(fd)) == _AS_MADE
        return (is_new and files.set_attributes(fd, (uid, gid), mode)) or made
    finally:
        os.close(fd)


def _restore_label(path: Path, label: str) -> bool:
    """A directory that holds anything has survived, and keeps the label that it has."""
    if not label or selinux.label_of(path) in ("", label):
        return False
    if any(entry.name != "lost+found" for entry in path.iterdir()):
        return False
    selinux.set_label(path, label)
    return True


def _attributes(found: os.stat_result) -> list[int]:
    return [found.st_uid, found.st_gid, stat.S_IMODE(found.st_mode)]


def _is_on_it(recipe: Recipe, *paths: str) -> bool:
    return bool(recipe) and any(f"mount {fstab.holding(path).point}" in recipe for path in paths)


def _real(path: str) -> str:
    return str(files.resolve(Path(path)))


@contextlib.contextmanager
def _recipe(layout: Layout, tools: Tools | None = None) -> Iterator[Recipe]:
    """Held by one at a time, and stored if it was changed."""
    path, lock = layout.instance_store, Lock(layout.runtime / "instance-store.lock")
    if not lock.acquire(min(tools.deadline.remaining(), 300) if tools else 60):
        raise AgentError("step_failed", "the instance store is still being rebuilt", f"see journalctl -u {mounts.UNIT}")
    try:
        old = path.read_text() if path.exists() else "{}"
        try:
            recipe: Recipe = json.loads(old)
        except ValueError:
            raise AgentError("step_failed", f"{path} is damaged", "remove it, then use run --again") from None
        yield recipe
        if (new := json.dumps(recipe, indent=1)) != old:
            write_file(path, new.encode(), 0o600)
    finally:
        lock.release()
