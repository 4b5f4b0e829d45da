"""The checkout as a wheelhouse for the guest, built as `make wheelhouse` builds one."""

from __future__ import annotations

import platform
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from .cache import cached
from .commands import host

CHECKOUT = Path(__file__).parents[3]
BUILDER = CHECKOUT / "packaging/wheelhouse.py"
INSTALLER = CHECKOUT / "packaging/install.sh"


def build_wheelhouse(version: str) -> Path:
    """For that Python. The same source gives the same wheel."""
    # The tools are kept, as pip would fetch its backend for every build.
    install = (sys.executable, "-m", "pip", "--quiet", "install", "hatchling", "uv", "--target")
    tools = cached("build-tools", sys.version, lambda to: host(*install, to))
    python = ("env", "--chdir", CHECKOUT, f"PYTHONPATH={tools}", sys.executable)
    target = ("--pythons", version, "--machines", platform.machine())
    with TemporaryDirectory() as directory:
        host(*python, "-m", "hatchling", "build", "--target", "wheel", "--directory", directory)
        [wheel] = Path(directory).glob("*.whl")
        inputs = [target, *(file.read_bytes() for file in (wheel, BUILDER, INSTALLER))]
        return cached("wheelhouse", inputs, lambda to: host(*python, BUILDER, wheel, to, *target))
