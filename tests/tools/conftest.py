"""Calls the commands that only read inside the test's own process, as starting Python is most of what they cost."""

import importlib
import os
from unittest import mock

import pytest
from harness.host import Result

from agent.cli.main import COMMANDS
from agent.logs import console
from agent.redaction import SECRETS, Secrets


@pytest.fixture
def in_process(host, capfd, monkeypatch):
    """This is like `host.agent`, for `doctor`, `drift`, `fingerprint`, `policy` and `validate`."""
    monkeypatch.chdir(host.directory)
    # A command may silence the console. This has the setting put back after the test.
    monkeypatch.setattr(console, "silent", console.silent)

    def call(command, *arguments, env=None):
        function = getattr(importlib.import_module(f"agent.cli.{COMMANDS[command][0]}"), command)
        capfd.readouterr()
        variables = {**host.env, **(env or {})}
        with mock.patch.dict(os.environ, variables, clear=True), mock.patch.dict(vars(SECRETS), vars(Secrets())):
            code = function([str(argument) for argument in arguments])
        return Result(code, *capfd.readouterr())

    return call
