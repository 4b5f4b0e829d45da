"""What a release stored opens whole in this one, and the instance's life goes on from there."""

import pytest
from harness import released, until
from harness.released import assert_status_is, open_whole

LAUNCHED = ("bootstrap-launch", "CONTINUE")
DRAINED = ("bootstrap-drain", "CONTINUE")


@pytest.fixture(params=["0.1.0", "7f4059d"])
def release(request):
    return released.FOLDER / request.param


@pytest.mark.parametrize(("standing", "code"), [("succeeded", 0), ("failed", 1)])
def test_a_closed_run_stays_as_it_was(host, release, fleet, standing, code):
    open_whole(host, release / standing)

    assert host.agent("resume").code == code
    assert host.run("steps: [{run: echo again >> $WORK/ran}]").code == code

    assert_status_is(host, release / standing / "status.json")
    assert host.lines("ran") == []
    assert host.marker() == f"{code}\n"
    assert fleet.stack.signals == []
    assert fleet.group.results == []
    assert fleet.group.health == []


def test_a_run_that_was_cut_off_goes_on_from_its_step(offline):
    released.restore(offline, released.FOLDER / "state-format-1")
    offline.set_firmware_id("i-0123456789abcdef0")
    assert_status_is(offline, released.FOLDER / "0.1.0/state-format-1.status.json")

    assert offline.agent("resume").code == 0

    assert offline.lines("out") == ["captured given"]
    attempts = [(step["name"], step["attempts"]) for step in offline.status()["steps"]]
    assert attempts == [("first", 1), ("second", 2)]
    assert offline.published()["boots"] == 2


def test_a_run_that_was_cut_off_in_a_computed_list_goes_on_from_its_item(host, fleet):
    open_whole(host, released.FOLDER / "7f4059d/in-a-computed-list")

    assert host.agent("resume").code == 0

    assert host.lines("ran") == ["c", "a", "d", "aacad"]
    assert fleet.stack.signals == ["SUCCESS"]


def test_a_success_that_is_owed_opens_whole(host, release):
    """That each unit then sends it is tested in test_released_units.py."""
    open_whole(host, release / "owing-success")


def test_a_failure_that_is_owed_is_told_with_the_removal_last(host, release, fleet):
    open_whole(host, release / "owing-failure")

    host.spawn("resume")
    until(lambda: fleet.group.results)

    told = [call.action for call in fleet.calls if call.action in ("SignalResource", "CompleteLifecycleAction")]
    assert told[0] == "SignalResource"
    assert fleet.stack.signals == ["FAILURE"]
    assert fleet.group.results == [("bootstrap-launch", "ABANDON")]
    assert host.lines("ran") == []


def test_an_instance_in_a_warm_pool_leaves_it_and_serves(host, release, aws):
    aws.add_stack()
    aws.add_group(hooks=released.HOOKS, warm_pool="Stopped", state="Warmed:Stopped")
    open_whole(host, release / "warm-pool")
    aws.group.leave_warm_pool()

    host.spawn("resume")
    until(lambda: aws.stack.signals and aws.group.results)

    assert aws.stack.signals == ["SUCCESS"]
    assert aws.group.results == [LAUNCHED]
    assert host.lines("ran") == ["boot", "serve captured"]


def test_an_instance_that_was_watched_is_checked_and_drained(host, release, aws):
    aws.add_stack(waiting=False)
    aws.add_group(hooks=released.HOOKS, state="InService")
    open_whole(host, release / "watching")

    host.spawn("resume")
    until(lambda: host.lines("checks"))
    (host.work / "down").touch()
    until(lambda: aws.group.health)
    aws.group.scale_in()
    host.nudge_watcher()
    until(lambda: aws.group.results)

    assert aws.group.health == ["Unhealthy"]
    assert aws.group.results == [DRAINED]
    assert host.lines("ran") == ["boot", "drain scale_in"]
