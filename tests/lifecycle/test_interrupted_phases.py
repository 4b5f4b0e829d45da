"""Later phases, when a kill or an error of the host comes at the worst time."""

import os
import signal

from harness import until

from agent.tools.simulator import Hook

LAUNCH, DRAIN = Hook("bootstrap-launch"), Hook("bootstrap-drain", "terminate")
IN, OUT = (LAUNCH.name, "CONTINUE"), (DRAIN.name, "CONTINUE")


def test_a_drain_keeps_its_hook_open_and_it_is_answered_though_runner_and_guard_are_lost(host, aws):
    aws.add_group(hooks=[LAUNCH, DRAIN])
    host.succeed("on_terminate: [{run: 'touch $WORK/held; sleep 600'}]")
    aws.group.scale_in()
    host.nudge_watcher()
    host.wait_for_file("held")
    until(lambda: DRAIN.name in aws.group.heartbeats)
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
