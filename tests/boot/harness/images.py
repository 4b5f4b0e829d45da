"""Images: Debian, then the agent's dependencies, then the agent. Only the last layer follows the source."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Callable

from .cache import cached
from .commands import host
from .debian import PYTHON, debian_root
from .nspawn import nspawn
from .overlay import overlay
from .wheels import build_wheel, requirements, wheelhouse

VENV = "/opt/bootstrap-agent"
PIP_INSTALL = f"{VENV}/bin/pip install --quiet --no-index --no-cache-dir"
RECIPE = Path(__file__).read_text()

Layers = Sequence[Path]


@dataclass(frozen=True)
class Images:
    pip_alone: Layers
    """The wheel and nothing else: no units, no systemd-python."""
    installed: Layers
    """With systemd-python, after `bootstrap-agent install`."""


def build_images(packages: tuple[str, ...]) -> Images:
    with TemporaryDirectory() as directory:
        wheel = build_wheel(Path(directory))
        needed = requirements(wheel)
        debian = [debian_root(packages)]
        base = _add_layer(debian, "dependencies", needed, lambda root: _install_dependencies(root, needed))
        pip_alone = _add_layer(base, "pip", wheel.read_bytes(), lambda root: _install_wheel(root, wheel))
        return Images(pip_alone, _add_layer(pip_alone, "installed", None, _install_agent))


def _install_dependencies(root: Path, needed: list[str]) -> None:
    _provision(root, f"python3 -m venv {VENV}; {PIP_INSTALL} /mnt/*.whl", mnt=wheelhouse(needed))


def _install_wheel(root: Path, wheel: Path) -> None:
    script = f"{PIP_INSTALL} /mnt/{wheel.name}; ln -s {VENV}/bin/bootstrap-agent /usr/local/bin/"
    _provision(root, script, mnt=wheel.parent)


def _install_agent(root: Path) -> None:
    # Debian's build of systemd-python saves putting a compiler in the image.
    link = f"ln -s /usr/lib/python3/dist-packages/systemd {VENV}/lib/python{PYTHON}/site-packages/"
    _provision(root, f"{link}; bootstrap-agent install")


def _provision(root: Path, script: str, mnt: Path | None = None) -> None:
    """Runs a script as an image builder would: in the image, which is not booted."""
    bind = [f"--bind-ro={mnt}:/mnt"] if mnt else []
    with nspawn(root) as container:
        host(*container, "--private-network", "--console=pipe", *bind, "sh", "-ec", script)


def _add_layer(below: Layers, name: str, inputs: object, change: Callable[[Path], None]) -> Layers:
    def build(layer: Path) -> None:
        with overlay(below, changes=layer) as root:
            change(root)

    return [*below, cached(name, (below, RECIPE, inputs), build)]
