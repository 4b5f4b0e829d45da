"""A success needs proof. These are the ways in which one could come about without it."""

import os
import signal

from harness import until
from harness.verdicts import FAILURE, heard

from agent.tools.simulator import Hook

FAILS_TO_SERVE = "on_service: [{run: touch $WORK/held}, {wait: WORK/go}, {run: exit 1}]"


def test_what_a_failed_attempt_created_does_not_skip_the_retry(offline):
    step = "{run: 'mkdir -p $WORK/x; echo x >> $WORK/tries; exit 1', creates: WORK/x, retries: 1}"
    assert offline.fail(f"steps: [{step}]")["message"].startswith("exit 1")
    assert offline.lines("tries") == ["x", "x"]


def test_an_always_step_that_exits_0_on_term_does_not_save_a_stopped_run(offline):
    runner = offline.start(
        """steps: [{run: "trap 'exit 0' TERM; echo $$ > $WORK/pid; sleep 600 & wait", always: true}]"""
    )
    (step,) = until(lambda: offline.lines("pid"))
    offline.signal([runner.pid, int(step)], signal.SIGTERM)  # systemd stops a unit like this.
    assert runner.wait() == 1
    assert offline.marker() == "1\n"
    assert offline.status()["reason"]["code"] == "terminated"


def test_only_rehearse_rehearses(host, fleet):
    host.fail("steps: [{run: touch $WORK/ran; exit 1}]", env={"BOOTSTRAP_AGENT_REHEARSAL": "show"})
    assert (heard(fleet), (host.work / "ran").exists()) == (FAILURE, True)


def test_the_gate_waits_for_on_service_on_the_way_out_of_a_running_pool(host, aws):
    aws.add_group(hooks=[Hook("bootstrap-launch")], warm_pool="Running")
    host.succeed("on_service: [{run: exit 1}]")
    (watcher,) = until(lambda: host.processes("resume"))
    host.nudge_watcher()
    os.kill(watcher, signal.SIGSTOP)  # A deployment can come before its next poll.
    aws.group.leave_warm_pool()
    assert host.agent("status", "--wait", "--timeout", "0.1").code == 3

    gate = host.spawn("status", "--wait")
    os.kill(watcher, signal.SIGCONT)
    host.nudge_watcher()

    assert gate.wait() == 1
    assert host.marker() == "1\n"


def test_the_marker_follows_on_service_on_the_way_out_of_a_stopped_pool(host, aws):
    aws.add_group(hooks=[Hook("bootstrap-launch")], warm_pool="Stopped")
    host.succeed(f"signals: {{codedeploy: {{marker: WORK/marker}}}}\n{FAILS_TO_SERVE}")
    host.cut_power()
    aws.group.leave_warm_pool()
    host.spawn("resume")
    host.wait_for_file("held")
    assert (host.marker(), host.lines("marker")) == (None, [])

    (host.work / "go").touch()

    assert until(lambda: host.lines("marker")) == ["1"]
    assert until(host.marker) == "1\n"
