"""Upgrading the package leaves the installed units as they are, so what they call must go on working."""

import json
import os
import re
import socket
import uuid

import pytest
from harness import released, until
from harness.cloud_init import start_cloud_init
from harness.installation import Installation
from harness.verdicts import SUCCESS, heard

OWING = released.FOLDER / "0.1.0/owing-success/state"
FIRST_UNITS = released.FOLDER / "units"
LATER_UNITS = released.FOLDER / "7f4059d/units"


@pytest.fixture
def start_unit(host):
    """Do what systemd would: run ExecStart, and for Type=notify wait for READY=1."""
    python = Installation(host).python
    address = f"@{uuid.uuid4()}"

    def start(name, folder=FIRST_UNITS):
        unit = (folder / name).read_text()
        command = re.search("(?m)^ExecStart=(.*)", unit)[1]
        _, *arguments = command.replace("%i", "launch").split()
        if "Type=notify" not in unit:
            return host.spawn(*arguments, program=[python])

        process = host.spawn(*arguments, program=[python], env={"NOTIFY_SOCKET": address})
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
    host.runtime.mkdir(parents=True)  # `run` or `resume` makes it before either of the other units starts.
    process = start_unit(unit)
    until(lambda: host.published_signals().get("cloudformation") == "delivered")
    assert process.wait() in (0, 5)
    assert fleet.stack.signals == ["SUCCESS"]
    assert fleet.group.results == []
    assert host.lines("ran") == []


@pytest.mark.parametrize("name", sorted(path.name for path in FIRST_UNITS.iterdir()))
def test_the_later_units_call_the_agent_as_the_first_did(name):
    """Because of this, the other tests here speak for both releases."""
    how_it_starts = re.compile("^(?:ExecStart|Type)=.*", re.M)
    first = how_it_starts.findall((FIRST_UNITS / name).read_text())
    later = how_it_starts.findall((LATER_UNITS / name).read_text())
    assert later == first


def test_the_unit_of_an_images_flag_begins_a_launch_that_awaits_cloud_init(host, fleet, start_unit):
    settings = host.root / "etc/bootstrap-agent"
    settings.mkdir(parents=True)
    (settings / "after-cloud-init.json").write_text('{"builder": "i-builder"}')
    start_cloud_init(host, "touch $WORK/began; until [ -e $WORK/go ]; do sleep 0.05; done")
    host.wait_for_file("began")

    assert start_unit("bootstrap-agent-cloud-init.service", LATER_UNITS).wait() == 0

    assert host.status()["state"] == "running"
    (host.work / "go").touch()
    assert heard(fleet) == SUCCESS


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
    until(lambda: host.processes("cfn-hup") == [process.pid])  # A hook may be between its fork and its exec.
    process.terminate()
    assert process.wait() == 0
