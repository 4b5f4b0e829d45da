"""A cgroup for each container. Without one, their systemds would share a tree and stop each other's units."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

MOUNTS = Path("/sys/fs/cgroup")


@contextmanager
def own_cgroup(name: str) -> Iterator[list[str]]:
    """Yields the words that start a command in a new cgroup, below this process's own."""
    groups = [parent / name for parent in _current()]
    for group in groups:
        group.mkdir()
    joins = "".join(f"echo $$ > '{group}/cgroup.procs'; " for group in groups)
    try:
        yield ["sh", "-ec", f'{joins}exec "$@"', "sh"]
    finally:
        for group in groups:
            for directory, _, _ in os.walk(group, topdown=False):
                os.rmdir(directory)


def _current() -> Iterator[Path]:
    """This process's place in each hierarchy by which systemd tracks processes."""
    unified = MOUNTS if (MOUNTS / "cgroup.controllers").exists() else MOUNTS / "unified"
    hierarchies = {"": unified, "name=systemd": MOUNTS / "systemd"}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers in hierarchies and hierarchies[controllers].exists():
            yield hierarchies[controllers] / path.lstrip("/")
