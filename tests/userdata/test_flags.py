"""--ready and --on-failure, on `run` and on `install`."""

import pytest
from harness import until
from harness.cloud_init import start_cloud_init
from harness.userdata import LINE
from harness.verdicts import FAILURE, SUCCESS, heard

from agent.tools.simulator import Hook


def states(host):
    return [step["state"] for step in host.published().get("steps", [])]


def test_the_launch_waits_for_each_ready_target(host, fleet):
    start_cloud_init(host, f"{LINE} --ready $WORK/first --ready $WORK/second; touch $WORK/first")
    until(lambda: states(host) == ["succeeded", "succeeded", "running"])
    assert fleet.stack.signals == []

    (host.work / "second").touch()
    assert heard(fleet) == SUCCESS


def test_a_ready_target_that_never_comes_is_named(host, fleet):
    host.config("steps: []")
    result = host.agent("run", "config.yaml", "--deadline", "8s", "--ready", str(host.work / "never"))

    assert result.code == 1
    assert heard(fleet) == FAILURE
    assert "never" in host.published()["reason"]["step"]


def test_the_ready_targets_of_the_image_count_for_every_launch(host, fleet):
    assert host.agent("install", "--ready", str(host.work / "up")).code == 0
    start_cloud_init(host, LINE)
    until(lambda: states(host) == ["succeeded", "running"])

    (host.work / "up").touch()
    assert heard(fleet) == SUCCESS


def test_a_ready_target_is_not_awaited_on_the_way_into_a_warm_pool(host, aws):
    aws.add_group(hooks=[Hook("bootstrap-launch")], warm_pool="Running")
    start_cloud_init(host, f"{LINE} --ready $WORK/up")
    assert until(lambda: aws.group.results) == [("bootstrap-launch", "CONTINUE")]

    aws.group.leave_warm_pool()
    host.nudge_watcher()
    until(lambda: "on_service" in host.status()["phases"])
    assert len(aws.group.results) == 1
    (host.work / "up").touch()
    assert until(lambda: aws.group.results[1:]) == [("bootstrap-launch", "CONTINUE")]


@pytest.mark.parametrize(("word", "health"), [("keep", []), ("unhealthy", ["Unhealthy"])])
def test_on_failure_is_known_even_if_the_config_cannot_be_read(host, aws, word, health):
    aws.add_group(hooks=[], state="InService")
    assert host.agent("run", "absent.yaml", "--on-failure", word).code == 1
    assert aws.group.health == health


@pytest.mark.parametrize(
    "flags", [["--ready", "not a unit"], ["--ready", "ftp://x"], ["--ignore", "a b"], ["--on-failure", "explode"]]
)
def test_a_wrong_value_is_named(offline, flags):
    result = offline.agent("install", *flags)
    assert result.code == 2
    assert flags[0] in result.stderr
