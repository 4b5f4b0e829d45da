"""The launch's check and the watcher's are the same check, or a whole fleet would pass one and fail the other."""

import signal

from harness import until


def test_the_launch_gives_up_on_a_check_that_outlasts_its_timeout(host, fleet):
    slow_at_first = "test -e $WORK/begun || { touch $WORK/begun; sleep 30; touch $WORK/waited-for; }"
    host.succeed({"health": {"check": {"run": slow_at_first}, "timeout": "1s"}})
    assert [path.name for path in host.work.iterdir()] == ["begun"]


def test_the_watcher_checks_with_the_path_that_userdata_exported(host, fleet):
    tool = host.work / "bin/is-up"
    tool.parent.mkdir()
    tool.write_text('#!/bin/sh\necho x >> "$WORK/checks"\n')
    tool.chmod(0o755)
    config = "health: {check: {run: is-up}, every: 0.1, failures: 1}"
    host.succeed(config, env={"PATH": f"{tool.parent}:{host.env['PATH']}", "DB_PASSWORD": "not-for-the-disk"})
    assert "not-for-the-disk" not in (host.state / "runs/launch/request.json").read_text()
    until(lambda: not host.processes("_guard"))
    host.signal(host.processes("resume"), signal.SIGKILL)
    until(lambda: not host.processes())
    checks = len(host.lines("checks"))

    host.spawn("resume")  # The unit starts it like this.

    until(lambda: len(host.lines("checks")) > checks + 2 or fleet.group.health)
    assert fleet.group.health == []
