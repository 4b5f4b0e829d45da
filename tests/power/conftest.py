import pytest

from tests.boot.harness.debian import KERNEL_PACKAGES, PACKAGES
from tests.boot.harness.fixtures import *  # noqa: F403
from tests.boot.harness.images import build_images

from .harness.virtual_machine import VirtualMachine


@pytest.fixture(scope="session")
def images():
    return build_images(PACKAGES + KERNEL_PACKAGES)


@pytest.fixture
def vm(root, aws, tmp_path):
    """A virtual machine that has not booted yet."""
    machine = VirtualMachine(root, tmp_path, aws.environment(), aws.instance.id)
    yield machine
    machine.cut_power()
    for disk in tmp_path.glob("*.img"):
        disk.unlink()
