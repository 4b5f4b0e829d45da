"""Images: Debian, and the agent put on it in each of two ways."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Callable

from .cache import cached
from .commands import host
from .debian import debian_root
from .nspawn import nspawn
from .overlay import overlay
from .wheels import build_wheelhouse

VENV = "/opt/bootstrap-agent"
NOT_NEEDED = ("bootstrap_agent-", "pip-")
PIP_INSTALL = f"cd /mnt/wheels; {VENV}/bin/pip install --quiet --no-index --no-cache-dir"
RECIPE = Path(__file__).read_text()

Layers = Sequence[Path]


@dataclass(frozen=True)
class Images:
    pip_alone: Layers
    """The wheel and nothing else: no units, no systemd-python."""
    installed: Layers
    """By packaging/install.sh: with the units and systemd-python."""
    wheelhouse: Path


def build_images(packages: tuple[str, ...]) -> Images:
    wheelhouse, debian = build_wheelhouse(), [debian_root(packages)]

    def add(below: Layers, name: str, inputs: object, script: str) -> Layers:
        return _add_layer(below, name, inputs, lambda root: _provision(root, script, wheelhouse))

    # A layer that outlives a change to the source.
    needed = [wheel.name for wheel in sorted(wheelhouse.glob("wheels/*")) if not wheel.name.startswith(NOT_NEEDED)]
    base = add(debian, "dependencies", needed, f"python3 -m venv {VENV}; {PIP_INSTALL} {' '.join(needed)}")
    by_pip = f"{PIP_INSTALL} bootstrap_agent-*; ln -s {VENV}/bin/bootstrap-agent /usr/local/bin/"
    return Images(
        pip_alone=add(base, "pip", wheelhouse, by_pip),
        installed=add(debian, "installed", wheelhouse, "sh /mnt/install.sh"),
        wheelhouse=wheelhouse,
    )


def _provision(root: Path, script: str, mnt: Path) -> None:
    """Runs a script as an image builder would: in the image, which is not booted."""
    with nspawn(root) as container:
        host(*container, "--private-network", "--console=pipe", f"--bind-ro={mnt}:/mnt", "sh", "-ec", script)


def _add_layer(below: Layers, name: str, inputs: object, change: Callable[[Path], None]) -> Layers:
    def build(layer: Path) -> None:
        with overlay(below, changes=layer) as root:
            change(root)

    return [*below, cached(name, (below, RECIPE, inputs), build)]
