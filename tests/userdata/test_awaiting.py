"""What may befall an instance while its launch is awaiting cloud-init."""

import shutil
import time

import pytest
from harness import until
from harness.cloud_init import start_cloud_init
from harness.verdicts import FAILURE, SUCCESS, heard

from agent.tools.simulator import Hook

LINE = "bootstrap-agent run --after-cloud-init"
HOLD = "until [ -e $WORK/go ]; do sleep 0.05; done"


def wait_until_awaiting(host):
    until(lambda: [step["state"] for step in host.published()["steps"]] == ["running"])


def test_a_scale_in_fails_the_launch_and_its_hook_is_answered(host, aws):
    aws.add_stack()
    aws.add_group(hooks=[Hook("bootstrap-drain", "terminate")], state="InService")
    start_cloud_init(host, f"{LINE}; {HOLD}")
    wait_until_awaiting(host)

    aws.group.scale_in()
    host.nudge_watcher()

    assert until(lambda: aws.group.results) == [("bootstrap-drain", "CONTINUE")]
    assert host.status()["reason"]["code"] == "terminated"


def delete_state(host):
    shutil.rmtree(host.state)


def damage_record(host):
    (host.state / "runs/launch/record.json").write_text("{")


@pytest.mark.parametrize("mishap", [delete_state, damage_record])
def test_a_second_line_does_not_wait_for_a_launch_whose_record_the_userdata_has_spoilt(host, fleet, mishap):
    host.config("steps: [{run: echo ran >> $WORK/ran}]")
    start_cloud_init(host, f"{LINE}; {HOLD}; {LINE} config.yaml")
    wait_until_awaiting(host)
    until(lambda: host.found().get("hooks"))  # By now the runner writes nothing more of its own accord.

    mishap(host)
    (host.work / "go").touch()

    assert heard(fleet) == SUCCESS
    assert host.lines("ran") == ["ran"]


def schedule_reboot(host):
    """Write what `shutdown -r +4` leaves for others to see."""
    schedule = host.root / "run/systemd/shutdown/scheduled"
    schedule.parent.mkdir(parents=True)
    schedule.write_text(f"USEC={int(time.time()) + 240}000000\nMODE=reboot\n")
    return schedule


def test_a_missing_mount_is_left_to_the_reboot_that_is_due_and_fails_if_that_is_called_off(host, fleet):
    schedule = schedule_reboot(host)
    (host.root / "etc").mkdir(exist_ok=True)
    (host.root / "etc/fstab").write_text("files:/ /shared nfs4 _netdev 0 0\n")
    start_cloud_init(host, LINE, config={"mounts": [["files:/", "/shared", "nfs4", "_netdev"]]})

    until(lambda: fleet.stack.signals or "waiting for its reboot" in host.agent("status").stdout)
    assert fleet.stack.signals == []

    schedule.unlink()
    assert heard(fleet) == FAILURE
    assert "/shared is not mounted" in host.status()["reason"]["message"]


def test_a_failed_script_does_not_wait_for_the_reboot_that_is_due(host, fleet):
    schedule_reboot(host)
    start_cloud_init(host, f"{LINE}; exit 1")

    assert heard(fleet) == FAILURE
