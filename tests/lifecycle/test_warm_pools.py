"""The rest of an instance's life: warm pools, later boots, drains and health."""

import os
import signal

import pytest
from harness import until

from agent.tools.simulator import Fault, Hook

HOOKS = [Hook("bootstrap-launch"), Hook("bootstrap-drain", "terminate")]
IN, OUT = ("bootstrap-launch", "CONTINUE"), ("bootstrap-drain", "CONTINUE")
LIFE = """
    steps: [{run: echo steps >> $WORK/ran}]
    on_boot: [{wait: WORK/go}, {run: echo on_boot >> $WORK/ran}]
    on_service: [{run: echo on_service >> $WORK/ran; test ! -e $WORK/break}]
    on_terminate:
      - run: echo "drain $CAUSE" >> $WORK/ran; echo "$LEFT" > $WORK/left
        env: {CAUSE: "{{ termination.cause }}", LEFT: "{{ termination.seconds_left }}"}
"""
HEALTH = "health: {check: {run: 'echo x >> $WORK/checks; test -e $WORK/up'}, every: 0.1, failures: 3}\n"


def settled(host, phase):
    def view():
        found = host.published()["phases"].get(phase)
        over = found and found["state"] != "running" and all(s["state"] != "pending" for s in found["signals"])
        return over and found

    return until(view)


def hears(host, aws, results):
    host.nudge_watcher()
    until(lambda: len(aws.group.results) >= len(results))
    assert aws.group.results == results


def test_out_of_a_stopped_pool_on_boot_comes_first_with_the_hook_open_and_the_gate_shut(host, aws):
    aws.add_stack()
    aws.add_group(hooks=HOOKS, warm_pool="Stopped")
    host.succeed(LIFE)
    assert (host.lines("ran"), aws.group.results, aws.stack.signals) == (["steps"], [IN], [])

    host.cut_power()
    aws.group.heartbeats.clear()
    aws.group.leave_warm_pool()
    host.spawn("resume")
    until(lambda: aws.group.heartbeats)
    assert host.agent("status", "--wait", "--timeout", "0.1").code == 3

    (host.work / "go").touch()
    assert host.agent("status", "--wait").code == 0
    until(lambda: aws.stack.signals == ["SUCCESS"])
    assert (host.lines("ran"), aws.group.results) == (["steps", "on_boot", "on_service"], [IN, IN])


def test_an_instance_serves_out_of_a_hibernated_pool_drains_into_it_and_serves_again(host, aws):
    aws.add_stack()
    aws.add_group(hooks=HOOKS, warm_pool="Hibernated")
    host.succeed(LIFE)
    assert (host.lines("ran"), aws.group.results, aws.stack.signals) == (["steps"], [IN], [])

    aws.instance.expire_tokens()
    aws.instance.expire_credentials()
    aws.group.leave_warm_pool()
    until(lambda: aws.stack.signals == ["SUCCESS"])  # with no nudge: the watcher looks by itself
    assert (host.lines("ran"), aws.group.results) == (["steps", "on_service"], [IN, IN])

    aws.group.scale_in(to_warm_pool=True)
    hears(host, aws, [IN, IN, OUT])
    aws.group.leave_warm_pool()
    hears(host, aws, [IN, IN, OUT, IN])
    assert host.lines("ran") == ["steps", "on_service", "drain warm_pool", "on_service"]


def test_a_failure_on_leaving_the_pool_is_abandoned_and_not_drained_twice(host, aws):
    aws.add_stack()
    aws.add_group(hooks=HOOKS, warm_pool="Running")
    host.succeed(LIFE)
    (host.work / "break").touch()
    aws.group.leave_warm_pool()
    hears(host, aws, [IN, ("bootstrap-launch", "ABANDON"), OUT])
    assert (aws.stack.signals, host.published()["state"]) == (["FAILURE"], "succeeded")
    assert host.agent("status", "--wait").code == 1


def test_on_boot_needs_no_process_between_boots_and_its_failure_removes_nothing(host, fleet):
    host.succeed("steps: []\non_boot: [{name: warm up, run: exit 7}]\non_service: [{run: touch $WORK/serving}]")
    assert (host.work / "serving").exists()
    until(lambda: not host.processes())
    host.cut_power()
    calls = len(fleet.calls)
    assert host.agent("resume").code == 0
    assert host.published()["phases"]["on_boot"]["reason"]["message"] == "exit 7"
    assert {call.service for call in fleet.calls[calls:]} == {"imds"}
    assert "warm up" in host.agent("status").stdout


def test_a_spot_notice_drains_once_across_a_restart_of_the_watcher_and_a_later_hook_is_answered(host, aws):
    aws.add_group(hooks=HOOKS)
    host.succeed(LIFE.rstrip() + "\n      - wait: WORK/go")
    aws.instance.spot_notice(120)
    host.nudge_watcher()
    host.wait_for_file("left")
    watcher = host.processes("resume")[0]
    os.kill(watcher, signal.SIGKILL)
    until(lambda: watcher not in host.processes("resume"))
    host.spawn("resume")
    (host.work / "go").touch()

    drain = settled(host, "on_terminate")
    assert (drain["state"], drain["cause"]) == ("succeeded", "spot")
    assert 0 < int(host.lines("left")[0]) <= 120
    aws.group.scale_in()
    hears(host, aws, [IN, OUT])
    assert host.lines("ran") == ["steps", "on_service", "drain spot"]


@pytest.mark.parametrize("drain", ["sleep 600", "kill -9 $PPID"])
def test_the_hook_is_completed_however_the_drain_ends(host, aws, drain):
    aws.add_group(hooks=HOOKS)
    host.succeed({"drain_deadline": 3 if "sleep" in drain else 600, "on_terminate": [{"run": drain}]})
    aws.group.scale_in()
    hears(host, aws, [IN, OUT])
    assert (settled(host, "on_terminate")["state"], aws.group.health) == ("failed", [])


def test_a_drain_runs_even_if_its_state_cannot_be_stored(host, aws):
    aws.add_group(hooks=HOOKS)
    host.succeed("on_terminate: [{run: echo $CAUSE > $WORK/drained, env: {CAUSE: '{{ termination.cause }}'}}]")
    (host.state / "runs/on_terminate").touch()  # in place of its directory
    aws.group.scale_in()
    hears(host, aws, [IN, OUT])
    assert host.lines("drained") == ["scale_in"]


def test_a_termination_during_the_bootstrap_stops_the_steps_and_drains(host, aws):
    aws.add_group(hooks=HOOKS)
    runner = host.start(
        """
        steps:
          - run: touch $WORK/held; sleep 600
          - {name: tidy, run: "sleep 2; echo x >> $WORK/tidied", always: true, retries: 3}
        on_terminate: [{run: touch $WORK/drained}]
        """
    )
    host.wait_for_file("held")
    aws.group.scale_in()
    hears(host, aws, [OUT])
    assert (runner.wait(), host.published()["reason"]["code"]) == (1, "terminated")
    assert (host.work / "drained").exists()
    tidy = host.published()["steps"][-1]
    assert (tidy["state"], host.lines("tidied")) == ("succeeded", ["x"])


def test_health_marks_the_instance_once_with_evidence_first_and_never_in_an_imds_outage(host, fleet):
    fleet.s3.create("logs")
    (host.work / "up").touch()
    host.succeed(f"{HEALTH}evidence: s3://logs/")
    until(lambda: '"watching"' in host.read_log())
    fleet.inject(Fault("reset", "imds"))
    host.nudge_watcher()
    until(lambda: "imds_lost" in host.read_log())
    (host.work / "up").unlink()
    polls = len(fleet.calls)
    until(lambda: host.nudge_watcher() or len(fleet.calls) > polls + 8)
    assert (fleet.group.health, host.read_log().count("imds_lost")) == ([], 1)

    fleet.clear_faults()
    host.nudge_watcher()

    assert settled(host, "health")["reason"]["code"] == "unhealthy"
    assert [c.action for c in fleet.calls if c.action in ("PutObject", "SetInstanceHealth")][-2:] == [
        "PutObject",
        "SetInstanceHealth",
    ]
    assert (fleet.group.health, host.published()["state"]) == (["Unhealthy"], "succeeded")


def test_a_check_that_never_passes_fails_the_launch(host, fleet):
    assert host.fail(f"{HEALTH}deadline: 20")["step"] == "health check"
    assert fleet.group.results == [("bootstrap-launch", "ABANDON")]


def test_after_a_reboot_the_check_counts_only_from_its_first_pass(host, fleet):
    (host.work / "up").touch()
    host.succeed(HEALTH)
    host.cut_power()
    (host.work / "up").unlink()
    (host.work / "checks").unlink()
    host.spawn("resume")
    until(lambda: len(host.lines("checks")) > 8)
    assert "health" not in host.status()["phases"]
