"""`on_terminate`, and the termination hook that waits for it."""

import os
import signal

import pytest
from harness import until
from lifecycle.phases import DRAINED, EVERY_PHASE, HOOKS, LAUNCHED, wait_for_results, wait_until_settled

from agent.tools.simulator import Fault

# The drain's last step waits until the test lets it go.
HELD_DRAIN = EVERY_PHASE.rstrip() + "\n      - wait: WORK/go"


@pytest.fixture(autouse=True)
def group_with_both_hooks(aws):
    aws.add_group(hooks=HOOKS)


def begin_spot_drain(host, aws):
    host.succeed(HELD_DRAIN)
    aws.instance.spot_notice(120)
    host.nudge_watcher()
    host.wait_for_file("left")


def restart_watcher(host):
    watcher = host.processes("resume")[0]
    os.kill(watcher, signal.SIGKILL)
    until(lambda: watcher not in host.processes("resume"))
    host.spawn("resume")


def test_a_spot_notice_starts_a_drain_that_knows_the_time_left(host, aws):
    begin_spot_drain(host, aws)
    (host.work / "go").touch()

    drain = wait_until_settled(host, "on_terminate")

    assert drain["cause"] == "spot"
    assert 0 < int(host.lines("left")[0]) <= 120


def test_a_spot_drain_is_repeated_neither_by_a_new_watcher_nor_for_the_later_hook(host, aws):
    begin_spot_drain(host, aws)

    restart_watcher(host)
    (host.work / "go").touch()
    assert wait_until_settled(host, "on_terminate")["state"] == "succeeded"

    aws.group.scale_in()
    assert wait_for_results(host, aws, 2) == [LAUNCHED, DRAINED]
    assert host.lines("ran") == ["steps", "on_service", "drain spot"]


@pytest.mark.parametrize(
    ("command", "drain_deadline"),
    [
        pytest.param("sleep 600", 3, id="it overruns"),
        pytest.param("kill -9 $PPID", 600, id="its runner is killed"),
    ],
)
def test_the_hook_is_completed_however_the_drain_ends(host, aws, command, drain_deadline):
    host.succeed({"drain_deadline": drain_deadline, "on_terminate": [{"run": command}]})

    aws.group.scale_in()

    assert wait_for_results(host, aws, 2) == [LAUNCHED, DRAINED]
    assert wait_until_settled(host, "on_terminate")["state"] == "failed"
    assert aws.group.health == []


def test_a_drain_runs_even_if_its_state_cannot_be_stored(host, aws):
    host.succeed("on_terminate: [{run: echo $CAUSE > $WORK/drained, env: {CAUSE: '{{ termination.cause }}'}}]")
    (host.state / "runs/on_terminate").touch()  # A file takes the place of the drain's directory.

    aws.group.scale_in()

    assert wait_for_results(host, aws, 2) == [LAUNCHED, DRAINED]
    assert host.lines("drained") == ["scale_in"]


def terminate_during_launch(host, aws):
    """Return the launch's exit code, once the termination hook has been answered."""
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
    assert wait_for_results(host, aws, 1) == [DRAINED]
    return runner.wait()


def test_a_termination_during_the_launch_stops_the_steps_and_drains(host, aws):
    exit_code = terminate_during_launch(host, aws)

    assert exit_code == 1
    assert host.published()["reason"]["code"] == "terminated"
    assert (host.work / "drained").exists()


def test_a_termination_during_the_launch_lets_an_always_step_run_once_to_its_end(host, aws):
    terminate_during_launch(host, aws)

    assert host.published()["steps"][-1]["state"] == "succeeded"
    assert host.lines("tidied") == ["x"]


def test_a_spot_instance_that_is_started_again_runs_on_service(host, aws):
    host.succeed("{on_service: [{run: echo serve >> $WORK/ran}], on_terminate: [{run: echo drain >> $WORK/ran}]}")
    aws.instance.spot_notice(0, action="stop")
    host.nudge_watcher()
    wait_until_settled(host, "on_terminate")
    host.cut_power()

    del aws.instance.metadata["spot/instance-action"]
    host.spawn("resume")

    assert host.agent("status", "--wait").code == 0
    assert host.lines("ran") == ["serve", "drain", "serve"]


LONG_DRAIN = """
    on_terminate:
      - run: touch $WORK/held; sleep 600
      - {run: touch $WORK/saved, always: true}
"""


def wait_for_always_step(host):
    """A slow machine may see the notice only after its time, and the agent then allows the usual two minutes."""
    until((host.work / "saved").exists, seconds=120)


def test_a_spot_notice_keeps_time_for_an_always_step(host, aws):
    host.succeed(LONG_DRAIN)

    aws.instance.spot_notice(10)
    host.nudge_watcher()

    wait_for_always_step(host)
    assert "kept for the always steps" in wait_until_settled(host, "on_terminate")["reason"]["message"]


def test_a_spot_notice_during_a_scale_in_keeps_time_for_an_always_step(host, aws):
    host.succeed(LONG_DRAIN)
    aws.group.scale_in()
    host.nudge_watcher()
    host.wait_for_file("held")

    aws.instance.spot_notice(10)

    wait_for_always_step(host)


def test_an_always_step_hears_of_the_failure_if_a_spot_notice_left_no_time_to_start_the_others(host, aws):
    host.succeed("on_terminate: [{run: sleep 600}, {run: touch $WORK/saved, always: true, when: failure is defined}]")
    aws.inject(Fault("slow", "autoscaling", "DescribeAutoScalingGroups", times=1, delay=4))

    aws.instance.spot_notice(8)
    host.nudge_watcher()

    wait_for_always_step(host)
