"""The agent's own files: deleted by a step, baked into an image, or written by a later release."""

import json
import os
import subprocess

import pytest
from harness import COMMAND, allow, released, until
from harness.installation import Installation
from harness.verdicts import FAILURE, SUCCESS, heard

SUCCEEDED = released.FOLDER / "0.1.0/succeeded"
LATER = {"from_a_later_release": [1]}


@pytest.mark.parametrize(
    "damage",
    ["find {runtime} -name '*.lock' -delete", "rm -rf {runtime} || true", "rm -rf {state} || true"],
    ids=["locks", "runtime", "state"],
)
def test_there_is_one_verdict_whatever_a_step_deletes(host, fleet, damage):
    script = f"{damage.format(runtime=host.runtime, state=host.state)}; echo x >> $WORK/ran"
    runner = host.start({"steps": [{"run": script}, {"wait": "WORK/go"}], "on_terminate": [{"run": "true"}]})
    host.wait_for_file("ran")
    allow(8, lambda: fleet.group.results)  # A second guard or watcher could take the run for lost.
    (host.work / "go").touch()

    code = runner.wait()
    heard(fleet)
    until(lambda: not host.processes("_guard", "launch") and not host.processes("_run", "launch"))

    assert (heard(fleet), code, host.marker()) in [(SUCCESS, 0, "0\n"), (FAILURE, 1, "1\n")]
    results = {call.params["LifecycleActionResult"] for call in fleet.calls if "LifecycleActionResult" in call.params}
    assert (len(results), host.lines("ran")) == (1, ["x"])


def bound_by_modes():
    """The command, without root's power to write where a mode forbids it."""
    if os.geteuid() != 0:
        return [COMMAND]
    drop = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
    if subprocess.run(["env", *drop, "true"], capture_output=True).returncode != 0:
        pytest.skip("root cannot drop a capability here")
    return [*drop, COMMAND]


def test_baked_state_that_cannot_be_removed_is_a_signalled_failure(host, fleet):
    released.restore(host, SUCCEEDED / "state")
    fleet.instance.id = "i-0fffffffffffffff1"
    for path in (host.state, *host.state.rglob("*")):
        path.chmod(path.stat().st_mode & ~0o222)

    result = host.run("steps: [{run: touch $WORK/ran}]", program=bound_by_modes())

    assert (result.code, fleet.stack.signals) == (1, ["FAILURE"]), result.output
    assert heard(fleet) == FAILURE
    assert host.agent("status", "--wait", "--timeout", "0.1").code != 0


def with_later_key(path, *inner):
    """Add an unknown key at the top of that file, and to the objects under the `inner` keys."""
    data = json.loads(path.read_text())
    data.update(LATER)
    for key in inner:
        objects = data[key] if isinstance(data[key], list) else [data[key]]
        for inner_object in objects:
            inner_object.update(LATER)
    path.write_text(json.dumps(data))


def journal_with_later_key(path):
    header, *changes = map(json.loads, path.read_text().splitlines())
    lines = [{**header, **LATER}]
    for index, step in changes:
        lines.append([index, {**step, **LATER}])
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def test_after_a_rollback_a_good_host_is_still_good(host, fleet):
    released.restore(host, SUCCEEDED / "state")
    run = host.state / "runs/launch"
    with_later_key(run / "record.json", "owner", "signals")
    with_later_key(run / "request.json", "flags", "declared", "watch")
    journal_with_later_key(run / "steps.jsonl")

    assert host.agent("resume").code == 0

    assert host.marker() == "0\n"
    steps = [(step["name"], step["state"]) for step in host.status()["steps"]]
    assert steps == [("first", "succeeded"), ("tolerated", "failed")]
    assert [call.action for call in fleet.calls if call.service != "imds"] == []


def test_a_run_that_goes_on_after_a_rollback_keeps_the_keys_that_it_does_not_know(offline):
    released.restore(offline, released.FOLDER / "state-format-1")
    offline.set_firmware_id("i-0123456789abcdef0")
    run = offline.state / "runs/launch"
    with_later_key(run / "record.json")
    with_later_key(run / "request.json")
    journal_with_later_key(run / "steps.jsonl")
    journal = (run / "steps.jsonl").read_text()

    assert offline.agent("resume").code == 0

    assert offline.lines("out") == ["captured given"]
    for name in ("record.json", "request.json"):
        assert json.loads((run / name).read_text())["from_a_later_release"] == [1]
    assert (run / "steps.jsonl").read_text().startswith(journal)


def test_a_drain_starts_once_the_package_is_back(host, aws):
    aws.add_group(hooks=released.HOOKS)
    installation = Installation(host)
    host.succeed("on_terminate: [{run: echo x >> $WORK/drains}]", program=installation.program)
    host.nudge_watcher()
    package = installation.packages / "agent"
    away = host.directory / "away"
    package.rename(away)
    # In its place is a module that only counts the starts which fail.
    stand_in = installation.packages / "agent.py"
    stand_in.write_text(f"print('x', file=open({str(host.work / 'starts')!r}, 'a'), flush=True)\nraise ImportError\n")
    aws.group.scale_in()
    host.nudge_watcher()
    until(lambda: len(host.lines("starts")) >= 2)

    away.rename(package)  # A package is preferred to a module of the same name.
    host.nudge_watcher()

    until(lambda: ("bootstrap-drain", "CONTINUE") in aws.group.results, 120)
    assert host.lines("drains") == ["x"]
