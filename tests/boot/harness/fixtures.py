"""The pytest fixtures and hooks that tests/boot and tests/power share."""

from __future__ import annotations

import pytest

from agent.tools.simulator import Hook, SimulatedAws

from .guest import Guest
from .images import images_of
from .network import private_network
from .overlay import overlay

__all__ = ["aws", "flavour", "images", "network", "pytest_itemcollected", "pytest_runtest_makereport", "root"]


@pytest.fixture
def flavour():
    """A property of `Images`. Parametrize it to boot the other image."""
    return "installed"


@pytest.fixture
def images(debian):
    return images_of(debian)


@pytest.fixture
def root(images, flavour):
    with overlay(getattr(images, flavour)) as directory:
        yield directory


@pytest.fixture
def network():
    with private_network() as namespace:
        yield namespace


@pytest.fixture
def aws(network):
    """A stack and a launch hook, both waiting for the guest."""
    with SimulatedAws() as simulated:
        simulated.add_stack()
        simulated.add_group(hooks=[Hook("bootstrap-launch", heartbeat_timeout=900)])
        yield simulated


def pytest_itemcollected(item):
    # The first test also builds the images. Each wait on a guest has a shorter bound of its own.
    item.add_marker(pytest.mark.timeout(1800))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.when == "call" and report.failed:
        for name, value in item.funcargs.items():
            if isinstance(value, Guest):
                report.sections.append((name, value.diagnostics()))
    return report
