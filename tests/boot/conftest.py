import pytest

from .harness.container import Machine
from .harness.debian import PACKAGES
from .harness.fixtures import *  # noqa: F403
from .harness.images import build_images


@pytest.fixture(scope="session")
def images():
    return build_images(PACKAGES)


@pytest.fixture
def machine(root, network, aws, tmp_path):
    """A container that has not booted yet."""
    container = Machine(root, tmp_path / "console", aws.environment(), network)
    yield container
    container.kill()
