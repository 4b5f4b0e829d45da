"""Directories that are built once and kept outside the checkout. Deleting the cache is always safe."""

from __future__ import annotations

import fcntl
import hashlib
import os
import shutil
from pathlib import Path
from typing import Callable

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "bootstrap-agent-tests"


def cached(name: str, inputs: object, build: Callable[[Path], object]) -> Path:
    """The directory that `build` fills for these inputs. Concurrent callers wait for one builder."""
    digest = hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
    finished = CACHE / f"{name}-{digest}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(f"{finished}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not finished.exists():
            partial = finished.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            partial.chmod(0o755)
            build(partial)
            partial.rename(finished)
    return finished
