import pytest
from boot.harness.debian import DEBIAN_12_WITH_KERNEL
from boot.harness.fixtures import *  # noqa: F403

from .harness.virtual_machine import VirtualMachine


@pytest.fixture
def debian():
    return DEBIAN_12_WITH_KERNEL


@pytest.fixture
def vm(root, aws, tmp_path):
    """A virtual machine that has not booted yet."""
    machine = VirtualMachine(root, tmp_path, aws.environment(), aws.instance.id)
    yield machine
    machine.cut_power()
    for disk in tmp_path.glob("*.img"):
        disk.unlink()
