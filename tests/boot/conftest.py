import pytest

from .harness.container import Machine
from .harness.debian import DEBIAN_12
from .harness.fixtures import *  # noqa: F403


@pytest.fixture
def debian():
    """Parametrize it to boot another release."""
    return DEBIAN_12


@pytest.fixture
def machine(root, network, aws, tmp_path):
    """A container that has not booted yet."""
    container = Machine(root, tmp_path / "console", aws.environment(), network)
    yield container
    container.kill()
