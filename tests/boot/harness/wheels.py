"""The checkout's wheel, and the wheels that it needs in the guest."""

from __future__ import annotations

import sys
import zipfile
from email import message_from_bytes
from pathlib import Path

from .cache import cached
from .commands import host
from .debian import PYTHON

CHECKOUT = Path(__file__).parents[3]
PIP = (sys.executable, "-m", "pip", "--quiet")


def build_wheel(directory: Path) -> Path:
    """The same source gives the same bytes. The backend is kept, as pip would fetch it for every build."""
    backend = cached("hatchling", sys.version, lambda to: host(*PIP, "install", "--target", to, "hatchling"))
    build = (sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", directory)
    host("env", "--chdir", CHECKOUT, f"PYTHONPATH={backend}", *build)
    return next(directory.glob("*.whl"))


def requirements(wheel: Path) -> list[str]:
    with zipfile.ZipFile(wheel) as archive:
        name = next(name for name in archive.namelist() if name.endswith(".dist-info/METADATA"))
        declared = message_from_bytes(archive.read(name)).get_all("Requires-Dist", [])
    return [requirement for requirement in declared if "extra ==" not in requirement]


def wheelhouse(needed: list[str]) -> Path:
    download = (*PIP, "download", "--only-binary=:all:", f"--python-version={PYTHON}")
    return cached("wheelhouse", (PYTHON, needed), lambda to: host(*download, "--dest", to, *needed))
