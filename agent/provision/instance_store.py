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
from agent.provision.store_files import StoreFiles
from agent.provision.tools import Tools

DISKS_SECONDS = 20
_LOCK_SECONDS = 60
_REBUILD_LOCK_SECONDS = 300
_NEW_DIRECTORY_ATTRIBUTES = [0, 0, 0o755]

# A recipe holds each part, in the order of building, under its kind and path: mount, swap, directory or files.
Recipe = dict[str, dict[str, Any]]


def mount(tools: Tools, wanted: Wanted) -> bool:
    """Call `mounts.mount`, and remember the mount if it rests on the instance store."""
    point = _real(wanted.point)
    kind = mounts.kind_of(wanted.source)
    with _recipe(tools.layout) as recipe:
        bind_source = _real(wanted.source) if kind == "bind" else None
        rebuilt = _rests_on_store(recipe, kind, point, bind_source)
        if bind_source and _is_on_store(recipe, bind_source):
            # A new store has no directories, so `optional` would always skip the mount.
            wanted = wanted._replace(optional=False)

    changed = mounts.mount(tools, wanted, rebuilt=rebuilt)

    with _recipe(tools.layout) as recipe:
        if rebuilt:
            _add_mount(recipe, wanted._replace(point=point), bind_source)
        else:
            recipe.pop(f"mount {point}", None)
    return changed


def _rests_on_store(recipe: Recipe, kind: str, point: str, bind_source: str | None) -> bool:
    if kind == INSTANCE_STORE:
        return True
    if kind == "share":
        return False
    if bind_source and mounts.is_remote(bind_source):
        return False
    if bind_source and _is_on_store(recipe, bind_source):
        return True
    return _is_on_store(recipe, os.path.dirname(point))


def _add_mount(recipe: Recipe, wanted: Wanted, bind_source: str | None) -> None:
    """The order matters: the directories that a mount needs are built before it, and its own top after it."""
    if bind_source:
        _add_directory(recipe, bind_source)
    _add_directory(recipe, os.path.dirname(wanted.point))

    disks = len(devices.instance_store()) if wanted.source == INSTANCE_STORE else 0
    recipe[f"mount {wanted.point}"] = {"wanted": wanted._asdict(), "disks": disks}
    _add_directory(recipe, wanted.point)


def swap_in_file(tools: Tools, name: str, size: int | None) -> bool:
    """Call `swap.in_file`, and remember the file if it lies on the instance store."""
    path = _real(name)
    with _recipe(tools.layout) as recipe:
        rebuilt = _is_on_store(recipe, path)

    changed = swap.in_file(tools, path, size, rebuilt=rebuilt)

    if rebuilt:
        with _recipe(tools.layout) as recipe:
            _add_directory(recipe, os.path.dirname(path))
            recipe[f"swap {path}"] = {"size": os.path.getsize(path)}
    return changed


def note_directories(layout: Layout, *paths: str) -> None:
    """Remember the paths that are on the instance store, and the present owner, mode and label of all those known."""
    with _recipe(layout) as recipe:
        for path in (*_paths_of(recipe, "directory"), *paths):
            _add_directory(recipe, path)


def first_file(layout: Layout) -> str:
    """Return the path of anything on the instance store that the recipe would not build again, or ""."""
    with _recipe(layout) as recipe:
        for point in _store_points(recipe):
            path = _files_on(recipe, point).first()
            if path:
                return path
    return ""


def keep_files(tools: Tools, folder: Path) -> None:
    """Copy the store's files into that folder, and have each rebuild of a blank store put them back."""
    with _recipe(tools.layout) as recipe:
        for number, point in enumerate(_store_points(recipe)):
            archive = folder / f"instance-store-{number}.tar"
            _files_on(recipe, point).copy_to(archive, tools)
            recipe[f"files {point}"] = {"archive": str(archive)}


def has_copy(layout: Layout) -> bool:
    with _recipe(layout) as recipe:
        return bool(_paths_of(recipe, "files"))


def drop_copy(layout: Layout) -> None:
    """The recipe is stored first, so that it never names an archive that is gone."""
    with _recipe(layout) as recipe:
        parts = [recipe.pop(f"files {point}") for point in _paths_of(recipe, "files")]
    for part in parts:
        files.remove(Path(part["archive"]))


def _store_points(recipe: Recipe) -> list[str]:
    points = _paths_of(recipe, "mount")
    return [point for point in points if recipe[f"mount {point}"]["wanted"]["source"] == INSTANCE_STORE]


def _files_on(recipe: Recipe, point: str) -> StoreFiles:
    return StoreFiles(point, directories=_paths_of(recipe, "directory"), swap_files=_paths_of(recipe, "swap"))


def _paths_of(recipe: Recipe, kind: str) -> list[str]:
    return [key.removeprefix(f"{kind} ") for key in recipe if key.startswith(f"{kind} ")]


def rebuild(tools: Tools) -> bool:
    """Follow the recipe, and tell whether anything had to be done. Data that survived, as after a reboot, is kept."""
    changed = False
    lock_seconds = min(tools.deadline.remaining(), _REBUILD_LOCK_SECONDS)
    with _recipe(tools.layout, lock_seconds) as recipe:
        for key, part in recipe.items():
            kind, _, path = key.partition(" ")
            if kind == "directory":
                changed |= _restore_directory(Path(path), part["attributes"])
                changed |= _restore_label(Path(path), part.get("label", ""))
            elif kind == "files":
                changed |= _files_on(recipe, path).put_back(Path(part["archive"]), tools)
            elif kind == "swap":
                changed |= swap.in_file(tools, path, part["size"], rebuilt=True)
            else:
                changed |= _restore_mount(tools, path, part)
    return changed


def _restore_mount(tools: Tools, point: str, part: dict[str, Any]) -> bool:
    _wait_for_disks(tools, part["disks"])
    try:
        return mounts.mount(tools, Wanted(**part["wanted"]), rebuilt=True, is_rebuilding=True)
    except Missing as absent:
        # The mount is optional. What follows is built on the root disk, as at a launch.
        tools.output(f"skipped {point}: {absent.message}\n".encode())
        return False


def _wait_for_disks(tools: Tools, count: int) -> None:
    """The kernel finds the disks one by one. If fewer come, the instance's type was changed while it was stopped."""

    def require_all_disks() -> None:
        if len(devices.instance_store()) < count:
            raise Transient("step_failed", f"waiting for {count} local disks")

    with contextlib.suppress(Transient):
        tools.patiently(require_all_disks, DISKS_SECONDS, longest=0.5)


def _add_directory(recipe: Recipe, path: str) -> None:
    """Add the directory and those above it, as far as they are on the instance store."""
    parents = [str(parent) for parent in reversed(Path(path).parents)]
    for folder in (*parents, path):
        if _is_on_store(recipe, folder) and os.path.isdir(folder):
            recipe[f"directory {folder}"] = {
                "attributes": _attributes(os.lstat(folder)),
                "label": selinux.label_of(Path(folder)),
            }


def _restore_directory(path: Path, attributes: list[int]) -> bool:
    """A directory that has an owner or a mode of its own has survived, and is left as it is."""
    path = files.resolve(path)
    changed = make_directories(path)
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        uid, gid, mode = attributes
        is_new = changed or _attributes(os.fstat(fd)) == _NEW_DIRECTORY_ATTRIBUTES
        if is_new:
            changed |= files.set_attributes(fd, (uid, gid), mode)
    finally:
        os.close(fd)
    return changed


def _restore_label(path: Path, label: str) -> bool:
    """A directory that holds anything has survived, and keeps the label that it has."""
    if not label or selinux.label_of(path) in ("", label):
        return False
    if any(entry.name != "lost+found" for entry in path.iterdir()):
        return False
    selinux.set_label(path, label)
    return True


def _attributes(status: os.stat_result) -> list[int]:
    return [status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)]


def _is_on_store(recipe: Recipe, path: str) -> bool:
    if not recipe:
        return False
    return f"mount {fstab.holding(path).point}" in recipe


def _real(path: str) -> str:
    return str(files.resolve(Path(path)))


@contextlib.contextmanager
def _recipe(layout: Layout, lock_seconds: float = _LOCK_SECONDS) -> Iterator[Recipe]:
    """Load the recipe under a lock, and store it afterwards if it was changed."""
    path = layout.instance_store
    lock = Lock(layout.runtime / "instance-store.lock")
    is_locked = lock.acquire(lock_seconds)
    if not is_locked:
        raise AgentError("step_failed", "the instance store is still being rebuilt", f"see journalctl -u {mounts.UNIT}")

    try:
        old = path.read_text() if path.exists() else "{}"
        try:
            recipe: Recipe = json.loads(old)
        except ValueError:
            raise AgentError("step_failed", f"{path} is damaged", "remove it, then use run --again") from None

        yield recipe

        new = json.dumps(recipe, indent=1)
        if new != old:
            write_file(path, new.encode(), 0o600)
    finally:
        lock.release()
