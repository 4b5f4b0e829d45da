"""What `status` and status.json say while a run goes on, and what `status` loads."""

import fcntl

from harness import allow, released, until


def test_status_wait_exits_3_when_it_times_out(host):
    assert host.agent("status", "--wait", "--timeout", "0.1").code == 3


def test_status_wait_outwaits_never_ran_and_a_run_that_has_detached(host, fleet):
    gate = host.spawn("status", "--wait")
    config = f"steps: [{{run: touch $WORK/begun}}, {{wait: {host.work}/go}}]"

    assert host.agent("run", "-", "--detach", input=config).code == 0

    host.wait_for_file("begun")
    assert host.agent("status").code == 3
    assert host.marker() is None
    assert gate.poll() is None
    (host.work / "go").touch()
    assert gate.wait() == 0
    assert host.marker() == "0\n"
    until(lambda: fleet.stack.signals == ["SUCCESS"])


def test_status_json_catches_up_with_a_step_whose_start_it_missed(offline):
    def states():
        return [step["state"] for step in offline.published()["steps"]]

    offline.start("steps: [{name: first, wait: WORK/go}, {name: second, wait: WORK/never}]")
    until(lambda: states() == ["running", "pending"])
    with open(offline.runtime / "status.lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        (offline.work / "go").touch()
        until(lambda: '"second"' in offline.read_log())
        allow(3, lambda: states() != ["running", "pending"])
        assert states() == ["running", "pending"]

    until(lambda: states() == ["succeeded", "running"])


def test_status_loads_no_heavy_library(offline):
    released.restore(offline, released.FOLDER / "0.1.0/succeeded/state")

    report = offline.agent("status", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr

    modules = {line.split()[-1] for line in report.splitlines()}
    assert "agent.state.view" in modules
    assert modules.isdisjoint({"boto3", "botocore", "requests", "structlog", "yaml"})
