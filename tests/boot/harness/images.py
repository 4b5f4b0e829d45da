"""Images: Debian, and the agent put on it in each of two ways. Each is built when a test first asks for it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path

from .cache import cached
from .commands import host
from .debian import Debian
from .nspawn import nspawn
from .overlay import overlay
from .wheels import build_wheelhouse

VENV = "/opt/bootstrap-agent"
NOT_NEEDED = ("bootstrap_agent-", "pip-")
PIP_INSTALL = f"cd /mnt/wheels; {VENV}/bin/pip install --quiet --no-index --no-cache-dir"
RECIPE = Path(__file__).read_text()

Layers = Sequence[Path]


class Images:
    def __init__(self, debian: Debian) -> None:
        self._debian = debian

    @cached_property
    def wheelhouse(self) -> Path:
        return build_wheelhouse(self._debian.python)

    @cached_property
    def installed(self) -> Layers:
        """By packaging/install.sh: with the units and systemd-python."""
        return self._add_layer([self._debian.root()], "installed", self.wheelhouse, "sh /mnt/install.sh")

    @cached_property
    def pip_alone(self) -> Layers:
        """The wheel and nothing else: no units, no systemd-python."""
        wheels = sorted(wheel.name for wheel in self.wheelhouse.glob("wheels/*"))
        needed = [name for name in wheels if not name.startswith(NOT_NEEDED)]
        dependencies = f"python3 -m venv {VENV}; {PIP_INSTALL} {' '.join(needed)}"
        agent = f"{PIP_INSTALL} bootstrap_agent-*; ln -s {VENV}/bin/bootstrap-agent /usr/local/bin/"
        # A layer that outlives a change to the source.
        base = self._add_layer([self._debian.root()], "dependencies", needed, dependencies)
        return self._add_layer(base, "pip", self.wheelhouse, agent)

    def _add_layer(self, below: Layers, name: str, inputs: object, script: str) -> Layers:
        """Runs a script as an image builder would: in the image, which is not booted."""
        options = ("--private-network", "--console=pipe", f"--bind-ro={self.wheelhouse}:/mnt")

        def build(layer: Path) -> None:
            with overlay(below, changes=layer) as root, nspawn(root) as container:
                host(*container, *options, "sh", "-ec", script)

        return [*below, cached(name, (below, RECIPE, inputs), build)]


@cache
def images_of(debian: Debian) -> Images:
    return Images(debian)
