"""Fixtures for a boot that several tests of one module share, as it is starting the agent that costs."""

import contextlib

import pytest
from harness import Host

from agent.tools.simulator import SimulatedAws

NO_AWS = {"AWS_EC2_METADATA_DISABLED": "true", "AWS_ENDPOINT_URL": "http://127.0.0.1:9"}


@pytest.fixture(scope="module")
def new_host(tmp_path_factory):
    """Makes hosts that last until the module ends. One that is given no simulated AWS has IMDS turned off."""
    with contextlib.ExitStack() as stack:

        def make(aws=None):
            variables = aws.environment() if aws else NO_AWS
            return stack.enter_context(Host(tmp_path_factory.mktemp("host"), variables))

        yield make


@pytest.fixture(scope="module")
def shared_aws():
    with SimulatedAws() as aws:
        yield aws
