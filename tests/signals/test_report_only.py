"""Under --report-only a verdict is stored and uploaded, and nothing in AWS is told or changed, on any path."""

import datetime
import json
import signal
import sys

import pytest
from harness import until
from harness.cloud_init import output_of, start_cloud_init
from harness.userdata import LINE
from harness.verdicts import FAILURE, changes, heard, reported
from lifecycle.phases import wait_until_settled

from agent.promise.delivery import outbox
from agent.promise.phases import PHASES
from agent.tools.simulator import Fault, Hook

FLAG = "--report-only"
EVIDENCE = "s3://logs/boot/"
BAD = "steps: [{name: break, run: exit 3}]"
SLOW = "steps: [{name: slow, run: touch $WORK/begun; sleep 600}]"


def lines_in_bucket(aws):
    keys = [key for key in aws.s3.keys("logs") if key.startswith("boot/runs/")]
    return [json.loads(aws.s3.get("logs", key)) for key in keys]


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize("state", ["succeeded", "failed"])
def test_no_phase_tells_a_listener_that_acts(phase, state):
    told = {signal.target for signal in outbox(phase, state, (), report_only=True)}

    assert told <= {"codedeploy", "report", "console", "evidence"}


@pytest.mark.parametrize(
    ("config", "flags", "code"),
    [
        ("steps: []", [FLAG], 0),
        (BAD, [FLAG], 1),
        (BAD, [FLAG, "--on-failure", "poweroff"], 1),
        ("steps: [", [FLAG], 1),
        ("steps: []", ["--deadline", FLAG], 2),
        ("steps: []", [f"{FLAG}=true"], 2),
        ("steps: []", ["--reprot_only"], 2),
        ("steps: []", ["\N{EM DASH}report-only"], 2),
    ],
)
def test_a_launch_changes_nothing(host, fleet, config, flags, code):
    result = host.run(config, *flags, "--wait-handle", fleet.wait_handle())

    assert result.code == code
    assert "report only" in result.stdout
    assert "power" not in result.output
    assert reported(host)["report_only"]
    assert changes(fleet) == []


@pytest.mark.parametrize(("config", "state"), [("steps: []", "succeeded"), (BAD, "failed")])
def test_each_boot_is_uploaded_with_the_hooks_that_it_leaves_waiting(host, aws, config, state):
    aws.s3.create("logs")
    aws.add_group(hooks=[Hook("bootstrap-launch"), Hook("bootstrap-drain", "terminate")])

    result = host.run(config, FLAG, "--evidence", EVIDENCE)

    [line] = lines_in_bucket(aws)
    assert line["state"] == state
    assert line["report_only"]
    for text in (result.stdout, " ".join(line["warnings"])):
        assert "hook bootstrap-launch is left waiting" in text
        assert "hook bootstrap-drain is left waiting" in text


def test_a_group_with_no_hook_gets_no_warning(host, aws):
    aws.add_group(hooks=[], state="InService")

    host.succeed("steps: []", FLAG)

    assert host.published()["warnings"] == []


def test_hooks_that_cannot_be_listed_are_a_warning(host, fleet):
    fleet.inject(Fault("deny", "autoscaling", "DescribeLifecycleHooks"))

    host.succeed("steps: []", FLAG)

    assert "cannot tell whether a hook is left waiting" in host.published()["warnings"][0]


def test_a_waiting_hook_is_named_before_the_verdict_and_gets_no_heartbeat(host, aws):
    aws.instance.pending_time -= datetime.timedelta(minutes=50)  # A heartbeat would be due at once.
    aws.add_group(hooks=[Hook("bootstrap-launch")])

    host.start(SLOW, FLAG)
    until(lambda: any("left waiting" in warning for warning in host.status().get("warnings", [])))

    assert changes(aws) == []


def test_the_guard_of_a_killed_runner_only_reports(host, fleet):
    runner = host.start(SLOW, FLAG)
    host.wait_for_file("begun")

    runner.send_signal(signal.SIGKILL)

    assert reported(host)["reason"]["code"] == "runner_died"
    assert changes(fleet) == []


@pytest.mark.parametrize("damaged", [[], ["record.json"], ["request.json"], ["record.json", "request.json"]])
def test_the_next_boot_only_reports_whatever_is_damaged(host, fleet, damaged):
    host.start(SLOW, FLAG)
    host.wait_for_file("begun")
    host.cut_power()
    for name in damaged:
        (host.state / "runs/launch" / name).write_text("{")

    host.spawn("resume")

    assert reported(host)["state"] == "failed"
    assert changes(fleet) == []


def test_a_second_run_without_the_flag_sends_nothing(host, fleet):
    host.fail(BAD, FLAG)

    host.fail(BAD, "--stack", "web", "--resource", "Group")

    assert changes(fleet) == []


def test_a_failing_health_check_removes_nothing(host, aws):
    aws.add_group(hooks=[], state="InService")
    (host.work / "up").touch()
    host.succeed("health: {check: {run: 'test -e $WORK/up'}, every: 0.1, failures: 1}", FLAG)

    (host.work / "up").unlink()

    assert wait_until_settled(host, "health")["report_only"]
    assert changes(aws) == []


def test_a_drain_runs_its_steps_and_answers_no_hook(host, aws):
    aws.add_group(hooks=[Hook("bootstrap-drain", "terminate")], state="InService")
    host.succeed("on_terminate: [{run: touch $WORK/drained}]", FLAG)

    aws.group.scale_in()
    host.nudge_watcher()

    assert "left waiting" in wait_until_settled(host, "on_terminate")["warnings"][0]
    assert (host.work / "drained").exists()
    assert changes(aws) == []


def test_a_failure_on_leaving_a_warm_pool_removes_nothing(host, aws):
    aws.add_stack()
    aws.add_group(hooks=[], warm_pool="Running")
    host.succeed("on_service: [{run: exit 3}]", FLAG)

    aws.group.leave_warm_pool()
    host.nudge_watcher()

    assert wait_until_settled(host, "on_service")["state"] == "failed"
    assert changes(aws) == []


def test_behind_a_load_balancer_the_stack_is_not_told_later_either(host, aws):
    aws.add_stack()
    aws.add_group(hooks=[], state="InService")
    aws.group.add_peer()
    aws.add_balancer(first_state="healthy")

    host.succeed("steps: []", FLAG)

    assert host.status()["phases"] == {}
    assert changes(aws) == []


def test_at_a_spot_notice_the_instance_stays_in_its_load_balancer(host, aws):
    aws.instance.metadata["instance-life-cycle"] = "spot"
    aws.add_group(hooks=[], state="InService")
    aws.group.add_peer()
    aws.add_balancer(first_state="healthy")
    host.succeed("on_terminate: [{run: 'true'}]", FLAG)

    aws.instance.spot_notice()
    host.nudge_watcher()

    assert wait_until_settled(host, "on_terminate")["state"] == "succeeded"
    assert changes(aws) == []


UNAWARE_CODE = """
from agent.host.machine import this_machine
from agent.run.parts import Parts
from agent.state.request import Request

parts = Parts(this_machine())
parts.set_up(Request().as_report())
parts.discovery(None).call("set_instance_health", parts.machine.deadline(60), InstanceId="i", HealthStatus="Unhealthy")
"""


def test_code_that_does_not_know_of_the_flag_is_refused_its_call(host, fleet):
    _, stderr = host.spawn("-c", UNAWARE_CODE, program=[sys.executable]).communicate()

    assert b"was not called, because of --report-only" in stderr
    assert changes(fleet) == []


def test_a_step_may_still_make_its_own_calls(host, aws):
    aws.add_group(hooks=[], state="InService")
    request = {"InstanceId": aws.instance.id, "HealthStatus": "Healthy", "ShouldRespectGracePeriod": False}
    step = {"aws": "autoscaling.SetInstanceHealth", "with": request}

    host.succeed({"steps": [step]}, FLAG)

    assert changes(aws) == ["SetInstanceHealth"]


def test_a_bad_line_neither_ends_the_userdata_nor_changes_its_own_signal(host, fleet):
    signal = f"bootstrap-agent cfn-signal --stack {fleet.stack.name} --resource {fleet.stack.resource}"

    start_cloud_init(host, f"set -e; {LINE} {FLAG} --redy x.service; {signal}")

    assert until(lambda: fleet.stack.signals) == ["SUCCESS"]
    assert reported(host)["reason"]["code"] == "bad_usage"
    assert "--redy" in output_of(host)
    assert changes(fleet) == ["SignalResource"]


@pytest.mark.parametrize("is_damaged", [False, True])
def test_the_flag_of_an_image_holds_for_every_launch(host, fleet, is_damaged):
    host.agent("install", FLAG, "--on-failure", "unhealthy")
    assert "only reports" in host.agent("install").stdout
    if is_damaged:
        (host.root / "etc/bootstrap-agent/flags.json").write_text("{")

    host.fail(BAD)

    assert changes(fleet) == []


@pytest.mark.parametrize("is_in_image", [True, False])
def test_status_says_when_it_is_the_image_that_keeps_a_launch_from_counting(host, fleet, is_in_image):
    if is_in_image:
        host.agent("install", FLAG)

    host.succeed("steps: []", *([] if is_in_image else [FLAG]))

    assert ("install --no-report-only" in host.agent("status").stdout) == is_in_image


def test_clean_says_that_the_image_still_only_reports(host):
    host.agent("install", FLAG)

    assert "only reports" in host.agent("clean").stdout


def test_an_image_can_be_made_to_enforce_and_keeps_its_evidence(host, fleet):
    fleet.s3.create("logs")
    host.agent("install", FLAG, "--evidence", EVIDENCE)
    host.agent("install", "--no-report-only")

    host.fail(BAD)

    assert heard(fleet) == FAILURE
    assert [line["report_only"] for line in lines_in_bucket(fleet)] == [False]
