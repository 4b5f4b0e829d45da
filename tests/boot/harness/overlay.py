"""A writable view of read-only layers."""

from __future__ import annotations

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkdtemp

from .cache import CACHE
from .commands import host


@contextmanager
def overlay(layers: Sequence[Path], changes: Path | None = None) -> Iterator[Path]:
    """Mounts `layers`, lowest first. What is written is kept in `changes`, or thrown away."""
    scratch = Path(mkdtemp(prefix="overlay-", dir=CACHE))
    root = scratch / "root"
    work = scratch / "work"
    upper = changes or scratch / "changes"
    for directory in (root, work, upper):
        directory.mkdir(exist_ok=True)
    upper.chmod(0o755)
    lower = ":".join(str(layer) for layer in reversed(layers))
    # `volatile` keeps a guest's sync from flushing the host's whole disk.
    options = f"lowerdir={lower},upperdir={upper},workdir={work},volatile"
    host("mount", "-t", "overlay", "-o", options, "overlay", root)
    try:
        yield root
    finally:
        host("umount", "--lazy", root)
        shutil.rmtree(scratch)


def inside(root: Path, path: str) -> Path:
    """Where the host sees a guest's path. An absolute link, such as /var/run, would lead to the host's."""
    found = root / path.lstrip("/")
    assert found.resolve().is_relative_to(root.resolve()), f"{path} goes through an absolute link"
    return found


def write(root: Path, path: str, content: str | bytes, mode: int = 0o644) -> None:
    file = inside(root, path)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content.encode() if isinstance(content, str) else content)
    file.chmod(mode)
