"""The health check, at the launch and under the watcher."""

import json
import re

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


def reboot_without_the_application(host):
    host.cut_power()
    (host.work / "up").unlink(missing_ok=True)
    (host.work / "checks").unlink(missing_ok=True)
    host.spawn("resume")


def test_after_a_reboot_failures_do_not_count_while_the_application_may_be_starting(host, fleet):
    (host.work / "up").touch()
    host.succeed(HEALTH)

    reboot_without_the_application(host)

    until(lambda: len(host.lines("checks")) > 8)
    status = host.status()
    assert "health" not in status["phases"]
    assert status["health_check"]["failures"] is None


def shorten_stored_deadline(host):
    """A deadline that is short enough to wait for would fail the launch on a slow machine."""
    path = host.state / "runs/launch/request.json"
    request = json.loads(path.read_text())
    assert request["watch"]["health"]["deadline"] == 600
    request["watch"]["health"]["deadline"] = 0.2
    path.write_text(json.dumps(request))


@pytest.mark.parametrize("codedeploy", ["false", "true"])
def test_an_application_that_never_comes_back_after_a_reboot_is_reported_after_the_deadline(host, fleet, codedeploy):
    (host.work / "up").touch()
    host.succeed(f"{HEALTH}deadline: 10m\nsignals: {{codedeploy: {codedeploy}}}")
    until(lambda: len(host.lines("checks")) > 3)
    until(lambda: not host.processes("_guard"))
    shorten_stored_deadline(host)

    reboot_without_the_application(host)

    assert until(lambda: fleet.group.health) == ["Unhealthy"]


def test_an_application_that_codedeploy_has_yet_to_bring_is_not_reported_after_a_reboot(host, fleet):
    host.succeed(f"{HEALTH}deadline: 10m\nsignals: {{codedeploy: true}}")
    until(lambda: not host.processes("_guard"))
    shorten_stored_deadline(host)

    reboot_without_the_application(host)

    until(lambda: len(host.lines("checks")) > 12 or fleet.group.health)
    assert "health" not in host.status()["phases"]


def test_status_shows_the_count_and_the_last_answer_for_as_long_as_the_check_fails(host, fleet):
    up = host.work / "up"
    up.touch()
    host.succeed({"health": {"check": str(up), "every": 0.1, "failures": 9000}})

    up.unlink()

    until(lambda: host.published().get("health_check", {}).get("failures", 0) >= 2)
    result = host.agent("status")
    assert result.code == 0
    assert re.search(r"health check failing: \d+ of 9000 failures in a row", result.stdout)
    assert f"last answer: {up} does not exist" in result.stdout

    up.touch()

    until(lambda: "health_check" not in host.published())


@pytest.fixture
def logging_in(host, fleet):
    """An instance in service, whose check logs in with a secret."""
    fleet.secrets.put("db", "first-password")
    (host.work / "password").write_text("first-password")
    host.succeed(LOGIN)


def rotate(host, aws):
    aws.secrets.put("db", "second-password")
    (host.work / "password").write_text("second-password")


def test_a_rotated_secret_removes_nothing_and_the_checks_go_on_with_the_new_one(host, fleet, logging_in):
    rotate(host, fleet)

    report = wait_until_settled(host, "health")
    assert report["signals"][-1]["detail"] == "withdrawn: the check passes again"
    checks = len(host.lines("checks"))
    host.nudge_watcher()
    until(lambda: len(host.lines("checks")) > checks + 8)
    status = host.status()
    assert status["phases"]["health"] == report
    assert "health_check" not in status
    assert fleet.group.health == []
    holders = [path for path in host.root.rglob("*") if path.is_file() and b"second-password" in path.read_bytes()]
    assert [(host.runtime in path.parents, path.stat().st_mode & 0o777) for path in holders] == [(True, 0o600)]


def test_an_instance_is_not_marked_while_its_secret_cannot_be_read_for_an_outage(host, fleet, logging_in):
    fleet.inject(Fault("reset", "secretsmanager"))

    rotate(host, fleet)

    until(lambda: "health_lookup_failed" in host.read_log())
    fleet.clear_faults()
    assert wait_until_settled(host, "health")["signals"][-1]["detail"] == "withdrawn: the check passes again"


def test_a_secret_that_may_no_longer_be_read_does_not_keep_a_dead_instance(host, fleet, logging_in):
    fleet.inject(Fault("deny", "secretsmanager"))

    (host.work / "password").unlink()

    assert until(lambda: fleet.group.health) == ["Unhealthy"]


def test_leaving_a_warm_pool_passes_the_check_with_a_secret_that_was_rotated_meanwhile(host, aws):
    aws.add_group(hooks=[LAUNCH_HOOK], warm_pool="Running")
    aws.secrets.put("db", "first-password")
    host.succeed(LOGIN)
    rotate(host, aws)

    aws.group.leave_warm_pool()

    assert wait_for_results(host, aws, 2) == [LAUNCHED, LAUNCHED]
