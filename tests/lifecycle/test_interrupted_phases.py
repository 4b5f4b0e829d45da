"""Later phases, when a reboot, a kill or an outage comes at the worst time."""

import json
import os
import signal

from harness import until

from agent.tools.simulator import Fault, Hook

LAUNCH, DRAIN = Hook("bootstrap-launch"), Hook("bootstrap-drain", "terminate")
IN, OUT = (LAUNCH.name, "CONTINUE"), (DRAIN.name, "CONTINUE")


def test_a_throttled_question_about_the_pool_still_leaves_a_watcher(host, aws):
    aws.add_group(hooks=[LAUNCH])
    aws.group.pool_state, aws.group.reuse = "Running", True
    aws.inject(Fault("throttle", "autoscaling", "DescribeWarmPool"))
    host.succeed("steps: []")
    assert host.processes("resume")


def test_on_boot_keeps_the_hook_open_and_the_gate_shut_on_the_way_out_of_the_pool(host, aws):
    aws.add_group(hooks=[LAUNCH], warm_pool="Stopped")
    host.succeed("on_boot: [{wait: WORK/go}]")
    host.cut_power()
    aws.group.heartbeats.clear()
    aws.group.leave_warm_pool()
    host.spawn("resume")
    until(lambda: aws.group.heartbeats)
    assert host.agent("status", "--wait", "--timeout", "0.1").code == 3
    (host.work / "go").touch()
    assert host.agent("status", "--wait").code == 0
    until(lambda: aws.group.results == [IN, IN])


def test_a_health_report_that_a_reboot_overtook_removes_nothing(host, fleet):
    (host.work / "up").touch()
    host.succeed("health: {check: {run: 'test -e $WORK/up && echo x >> $WORK/passes'}, every: 0.1, failures: 1}")
    outage = Fault("error", "autoscaling", "SetInstanceHealth")
    fleet.inject(outage)
    (host.work / "up").unlink()
    until(lambda: outage.hits)
    host.cut_power()
    fleet.clear_faults()
    (host.work / "passes").unlink()
    (host.work / "up").touch()
    host.spawn("resume")
    until(lambda: host.published()["phases"]["health"]["signals"][-1]["state"] != "pending")
    assert fleet.group.health == []
    until(lambda: len(host.lines("passes")) > 1)  # the check goes on


def test_the_hook_is_answered_when_a_drain_loses_its_runner_and_its_guard(host, aws):
    aws.add_group(hooks=[LAUNCH, DRAIN])
    host.succeed("on_terminate: [{run: 'touch $WORK/held; sleep 600'}]")
    aws.group.scale_in()
    host.nudge_watcher()
    host.wait_for_file("held")
    both = host.processes("on_terminate")
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in both:
            os.kill(pid, number)
    until(lambda: aws.group.results == [IN, OUT])


def test_the_watcher_outlasts_an_error_of_the_host(host, aws):
    aws.add_group(hooks=[LAUNCH, DRAIN])
    host.succeed("steps: []")
    obstacle = host.runtime / "on_terminate.lock"
    obstacle.mkdir()
    aws.group.scale_in()
    host.nudge_watcher()
    until(lambda: "watch_failed" in host.read_log() or not host.processes("resume"))
    obstacle.rmdir()
    host.nudge_watcher()
    until(lambda: aws.group.results == [IN, OUT])


def test_an_on_boot_that_keeps_rebooting_is_stopped(offline):
    offline.succeed("on_boot: [{run: 'echo x >> $WORK/boots'}]")
    offline.cut_power()
    offline.agent("resume")
    offline.cut_power()
    record = offline.state / "runs/on_boot/record.json"
    record.write_text(json.dumps({**json.loads(record.read_text()), "state": "running", "boots": 5}))
    offline.agent("resume")
    assert offline.lines("boots") == ["x"]
    assert offline.status()["phases"]["on_boot"]["reason"]["code"] == "too_many_boots"
