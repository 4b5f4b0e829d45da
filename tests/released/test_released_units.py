"""Upgrading the package leaves the installed units as they are, so what they call must go on working."""

import json
import os
import re
import socket
import uuid

import pytest
from harness import released, until
from harness.installation import Installation

OWING = released.FOLDER / "0.1.0/owing-success/state"


@pytest.fixture
def start_unit(host):
    """Does what systemd would: runs ExecStart, and for Type=notify waits for READY=1."""
    python = Installation(host).python
    address = f"@{uuid.uuid4()}"

    def start(name):
        unit = (released.FOLDER / "units" / name).read_text()
        _python, *arguments = re.search("^ExecStart=(.*)", unit, re.M)[1].replace("%i", "launch").split()
        notifies = "Type=notify" in unit
        process = host.spawn(*arguments, program=[python], env={"NOTIFY_SOCKET": address} if notifies else {})
        if notifies:
            until(lambda: b"READY=1" in notices.recv(4096))
        return process

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notices:
        notices.bind(address.replace("@", "\0"))
        notices.settimeout(60)
        yield start


@pytest.mark.parametrize(
    "unit", ["bootstrap-agent.service", "bootstrap-agent-run@.service", "bootstrap-agent-guard@.service"]
)
def test_each_unit_of_a_run_gets_ready_and_sends_what_is_owed_to_the_one_who_has_not_heard(
    host, fleet, start_unit, unit
):
    released.restore(host, OWING)
    host.runtime.mkdir(parents=True)  # `run` or `resume` makes it before either of the other units starts
    process = start_unit(unit)
    until(lambda: host.published_signals().get("cloudformation") == "delivered")
    assert process.wait() in (0, 5)
    assert (fleet.stack.signals, fleet.group.results, host.lines("ran")) == (["SUCCESS"], [], [])


def test_the_storage_unit_follows_a_stored_recipe(host, start_unit):
    scratch = host.work / "scratch"
    host.state.mkdir(parents=True)
    recipe = {f"directory {scratch}": {"attributes": [os.getuid(), os.getgid(), 0o750]}}
    (host.state / "instance-store.json").write_text(json.dumps(recipe))
    assert start_unit("bootstrap-agent-storage.service").wait() == 0
    assert scratch.stat().st_mode & 0o777 == 0o750


def test_the_unit_of_cfn_hup_polls_in_the_foreground_until_term(host, aws, start_unit):
    aws.add_stack(waiting=False, metadata={"Group": {"version": "1"}})
    settings = host.root / "etc/cfn"
    settings.mkdir(parents=True)
    (settings / "cfn-hup.conf").write_text("[main]\nstack=web\n")
    (settings / "hooks.conf").write_text("[app]\ntriggers=post.add\npath=Resources.Group.Metadata\naction=true\n")
    process = start_unit("cfn-hup.service")
    until(lambda: any(call.action == "DescribeStackResource" for call in aws.calls))
    until(lambda: host.processes("cfn-hup") == [process.pid])  # a hook may be between its fork and its exec
    process.terminate()
    assert process.wait() == 0
