"""Shared fixtures. Tests drive the installed command, against a simulated AWS, under a temporary root."""

import signal

import pytest
from harness import Host, loopback_only

from agent.tools.simulator import Hook, SimulatedAws

pytest.register_assert_rewrite("harness.invariants", "boot.harness.verdicts")

OFFLINE_VARIABLES = {"AWS_EC2_METADATA_DISABLED": "true", "AWS_ENDPOINT_URL": "http://127.0.0.1:9"}


def pytest_configure(config):
    from hypothesis import settings

    loopback_only.install_for_good()
    # A shell has a background job ignore these, and every command under test would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGQUIT, signal.SIG_DFL)
    # Seeded, so that a run can be repeated; and no deadline, as speed is not what these test.
    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")


@pytest.fixture
def aws():
    with SimulatedAws() as simulated:
        yield simulated


@pytest.fixture
def fleet(aws):
    """The usual place of an instance: a group with a launch hook, in a stack that waits."""
    aws.add_stack()
    aws.add_group(hooks=[Hook("bootstrap-launch")])
    return aws


@pytest.fixture
def host(tmp_path, aws):
    """An instance in the simulated AWS."""
    with Host(tmp_path, aws.environment()) as instance:
        yield instance


@pytest.fixture
def offline(tmp_path):
    """A machine with IMDS turned off: a quicker place for tests of steps alone."""
    with Host(tmp_path, OFFLINE_VARIABLES) as machine:
        yield machine


# The fixtures below last for a whole file, so that its tests can each check one thing about the same run.


@pytest.fixture(scope="module")
def shared_aws():
    with SimulatedAws() as simulated:
        yield simulated


@pytest.fixture(scope="module")
def shared_host(tmp_path_factory, shared_aws):
    with Host(tmp_path_factory.mktemp("host"), shared_aws.environment()) as instance:
        yield instance


@pytest.fixture(scope="module")
def shared_offline(tmp_path_factory):
    with Host(tmp_path_factory.mktemp("offline"), OFFLINE_VARIABLES) as machine:
        yield machine
