"""Fixtures for the tests of the cfn-* commands."""

import logging
import os
import signal
from types import SimpleNamespace
from unittest import mock

import pytest
from init_support import proxy_server

from agent import logs
from agent.cli import cfn, cfn_hup
from agent.deadline import Deadline
from agent.errors import AgentError
from agent.host import process
from agent.host.layout import Layout
from agent.provision.tools import Tools


@pytest.fixture
def web():
    with proxy_server() as server:
        yield server


@pytest.fixture
def context(offline, monkeypatch):
    """As much of a step's context as the actions of an Init block use."""
    for name in ("BOOTSTRAP_AGENT_ROOT", "WORK"):
        monkeypatch.setenv(name, offline.env[name])
    monkeypatch.setenv("PATH", f"{offline.work}:{offline.env['PATH']}")
    deadline = Deadline()
    layout = Layout()
    output = bytearray().extend

    def run(argv, env, output):
        return process.run(argv, deadline, output, env=process.environment(None, env))

    tools = Tools(layout, deadline, output, run, lambda _: None)
    return SimpleNamespace(
        name="step", layout=layout, deadline=deadline, output=output, register=None, tools=tools, captured={}
    )


@pytest.fixture
def call(host, monkeypatch, capfd):
    """Call a helper in this process, which saves a second. Return its exit code or its error, and its stdout."""
    helpers = {
        "cfn-init": cfn.cfn_init,
        "cfn-signal": cfn.cfn_signal,
        "cfn-get-metadata": cfn.cfn_get_metadata,
        "cfn-hup": cfn_hup.cfn_hup,
    }

    def call(name, *arguments, env=None):
        variables = {**host.env, "TEST_HOST": ""}
        variables.update(env or {})
        with mock.patch.dict(os.environ, variables, clear=True):
            try:
                outcome = helpers[name]([str(argument) for argument in arguments])
            except AgentError as error:
                outcome = error
        return outcome, capfd.readouterr().out

    # A helper expects to own its process, so all that it changes is put back.
    wire_logger = logging.getLogger("urllib3.connectionpool")
    monkeypatch.setattr(wire_logger, "handlers", wire_logger.handlers)
    monkeypatch.setattr(logs.console, "silent", logs.console.silent)
    umask = os.umask(0o022)
    term_handler = signal.getsignal(signal.SIGTERM)

    yield call

    logs.copy_events(lambda level, line: None)
    wire_logger.setLevel(logging.NOTSET)
    signal.signal(signal.SIGTERM, term_handler)
    os.umask(umask)
