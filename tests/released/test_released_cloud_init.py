"""A launch that a release left awaiting cloud-init opens whole in this one, and the next boot gives its verdict."""

import pytest
from harness import released
from harness.cloud_init import leave_scripts_begun, start_cloud_init
from harness.verdicts import FAILURE, SUCCESS, heard

RELEASE = released.FOLDER / "7f4059d"


@pytest.fixture
def next_boot(host, fleet):
    """Open a stored state, boot with a cloud-init that runs the script, and return the status after the verdict."""
    fleet.s3.create(released.BUCKET)

    def boot(standing, script):
        released.open_whole(host, RELEASE / standing)
        start_cloud_init(host, script).wait()
        host.agent("resume")
        return host.status()

    return boot


def test_a_launch_that_awaited_its_reboot_runs_its_saved_config_and_succeeds(host, fleet, next_boot):
    status = next_boot("awaiting-cloud-init", "true")

    assert heard(fleet) == SUCCESS
    assert status["state"] == "succeeded"
    assert host.lines("ran") == ["first"]


def test_a_launch_that_awaited_its_reboot_fails_with_the_next_boots_cloud_init(host, fleet, next_boot):
    status = next_boot("awaiting-cloud-init", "exit 1")

    assert heard(fleet) == FAILURE
    assert status["reason"]["code"] == "cloud_init_failed"
    assert host.lines("ran") == []


def test_a_launch_whose_userdata_was_cut_off_fails_though_the_next_boots_cloud_init_ends_well(host, fleet, next_boot):
    leave_scripts_begun(host)  # This is cloud-init's own record, which is no part of the agent's state.
    status = next_boot("cut-off", "true")

    assert heard(fleet) == FAILURE
    assert status["reason"]["code"] == "cloud_init_failed"
    assert host.lines("ran") == []
    assert f"boot/{fleet.instance.id}/status.json" in fleet.s3.keys(released.BUCKET)
