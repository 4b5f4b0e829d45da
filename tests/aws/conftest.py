"""Fixtures for tests that call the clients inside the test's own process."""

import os
import ssl

import pytest
import trustme

from agent.aws import traffic
from agent.aws.connection import Aws


@pytest.fixture
def connection(aws, monkeypatch):
    """The agent's way to the simulated AWS, with none of the developer's settings."""
    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for name, value in aws.environment().items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(traffic, "SLOTS", traffic.Slots())  # An earlier test may have been told to slow down.
    return Aws(None)


@pytest.fixture
def tls(connection, tmp_path, monkeypatch):
    """A server's context, with a certificate that the agent trusts."""
    authority = trustme.CA()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "ca.pem"))
    return context
