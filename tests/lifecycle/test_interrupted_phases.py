"""Later phases, when a kill or an error of the host comes at the worst time."""

import os
import signal

from harness import until
from lifecycle.phases import DRAIN_HOOK, DRAINED, HOOKS, LAUNCHED


def begin_endless_drain(host, aws):
    aws.add_group(hooks=HOOKS)
    host.succeed("on_terminate: [{run: 'touch $WORK/held; sleep 600'}]")
    aws.group.scale_in()
    host.nudge_watcher()
    host.wait_for_file("held")


def test_a_drain_keeps_its_hook_open(host, aws):
    begin_endless_drain(host, aws)

    until(lambda: DRAIN_HOOK.name in aws.group.heartbeats)


def test_the_hook_is_answered_though_a_drain_loses_both_runner_and_guard(host, aws):
    begin_endless_drain(host, aws)

    # Both are stopped before either is killed, so that neither can act on the other's death.
    runner_and_guard = host.processes("on_terminate")
    for pid in runner_and_guard:
        os.kill(pid, signal.SIGSTOP)
    for pid in runner_and_guard:
        os.kill(pid, signal.SIGKILL)

    until(lambda: aws.group.results == [LAUNCHED, DRAINED])


def test_the_watcher_outlasts_an_error_of_the_host(host, aws):
    aws.add_group(hooks=HOOKS)
    host.succeed("steps: []")
    obstacle = host.runtime / "on_terminate.lock"
    obstacle.mkdir()

    aws.group.scale_in()
    host.nudge_watcher()
    until(lambda: "watch_failed" in host.read_log() or not host.processes("resume"))

    obstacle.rmdir()
    host.nudge_watcher()
    until(lambda: aws.group.results == [LAUNCHED, DRAINED])
