"""The health check, at the launch and under the watcher."""

import pytest
from harness import until
from lifecycle.phases import ABANDONED, LAUNCH_HOOK, LAUNCHED, wait_for_results, wait_until_settled

from agent.tools.simulator import Fault

HEALTH = "health: {check: {run: 'echo x >> $WORK/checks; test -e $WORK/up'}, every: 0.1, failures: 3}\n"
LOGIN = {
    "vars": {"password": "{{ secret('db') }}"},
    "env": {"PASSWORD": "{{ vars.password }}"},
    "health": {"check": {"run": 'echo x >> $WORK/checks; test "$PASSWORD" = "$(cat $WORK/password)"'}, "every": 0.1},
}


@pytest.fixture
def sick_in_imds_outage(host, fleet):
    """The instance launches in good health. Then IMDS goes down, and then the application."""
    fleet.s3.create("logs")
    (host.work / "up").touch()
    host.succeed(f"{HEALTH}evidence: s3://logs/")
    until(lambda: '"watching"' in host.read_log())

    fleet.inject(Fault("reset", "imds"))
    host.nudge_watcher()
    until(lambda: "imds_lost" in host.read_log())
    (host.work / "up").unlink()


def test_a_failing_check_removes_nothing_during_an_outage_of_imds(host, fleet, sick_in_imds_outage):
    calls_before = len(fleet.calls)

    def has_polled_often():
        host.nudge_watcher()
        return len(fleet.calls) > calls_before + 8

    until(has_polled_often)

    assert fleet.group.health == []
    assert host.read_log().count("imds_lost") == 1


def test_a_failing_check_marks_the_instance_once_and_after_the_evidence(host, fleet, sick_in_imds_outage):
    fleet.clear_faults()
    host.nudge_watcher()

    report = wait_until_settled(host, "health")

    assert report["reason"]["code"] == "unhealthy"
    actions = [call.action for call in fleet.calls if call.action in ("PutObject", "SetInstanceHealth")]
    assert actions[-2:] == ["PutObject", "SetInstanceHealth"]
    assert fleet.group.health == ["Unhealthy"]
    assert host.published()["state"] == "succeeded"


def test_a_check_that_never_passes_fails_the_launch(host, fleet):
    reason = host.fail(f"{HEALTH}deadline: 20")

    assert reason["step"] == "health check"
    assert fleet.group.results == [ABANDONED]


def test_after_a_reboot_the_check_counts_only_from_its_first_pass(host, fleet):
    (host.work / "up").touch()
    host.succeed(HEALTH)
    host.cut_power()
    (host.work / "up").unlink()
    (host.work / "checks").unlink()

    host.spawn("resume")
    until(lambda: len(host.lines("checks")) > 8)

    assert "health" not in host.status()["phases"]


def test_leaving_a_warm_pool_passes_the_check_with_a_secret_that_was_rotated_meanwhile(host, aws):
    aws.add_group(hooks=[LAUNCH_HOOK], warm_pool="Running")
    aws.secrets.put("db", "first-password")
    host.succeed(LOGIN)
    aws.secrets.put("db", "second-password")
    (host.work / "password").write_text("second-password")

    aws.group.leave_warm_pool()

    assert wait_for_results(host, aws, 2) == [LAUNCHED, LAUNCHED]
