"""What each listener hears of one failed launch, and what `status` shows of it."""

import json
from typing import NamedTuple

import pytest
from harness import Host, Result

from agent.tools.simulator import Hook, SimulatedAws

LINES_OF_A_SCREEN = 28  # Two of them are for the evidence and the wait handle.


class Boot(NamedTuple):
    host: Host
    aws: SimulatedAws
    result: Result
    status: Result


@pytest.fixture(scope="module")
def boot(tmp_path_factory):
    """A launch of 41 steps, of which the middle one fails."""
    with SimulatedAws() as aws, Host(tmp_path_factory.mktemp("failed"), aws.environment()) as host:
        aws.add_stack()
        aws.add_group(hooks=[Hook("bootstrap-launch")])
        aws.s3.create("logs")
        steps = [{"name": f"s{number}", "directory": f"WORK/{number}"} for number in range(40)]
        steps.insert(20, {"name": "migrate", "run": "seq 500; echo no such table; exit 3"})

        result = host.run({"steps": steps, "evidence": "s3://logs/boot/"}, "--wait-handle", aws.wait_handle())

        yield Boot(host, aws, result, host.agent("status"))


def test_run_and_status_exit_1(boot):
    assert boot.result.code == 1
    assert boot.status.code == 1


def test_the_listeners_are_told_in_order_with_the_removal_last(boot):
    order = ["PutObject", "SignalResource", "signal", "CompleteLifecycleAction"]
    actions = [call.action for call in boot.aws.calls if call.action in order]
    assert list(dict.fromkeys(actions)) == order


def test_every_listener_hears_of_the_failure(boot):
    assert boot.host.marker() == "1\n"
    assert boot.aws.stack.signals == ["FAILURE"]
    assert boot.aws.wait_handle_signals[0]["Reason"] == 'step "migrate": exit 3'
    assert boot.aws.group.results == [("bootstrap-launch", "ABANDON")]
    assert boot.aws.group.health == []


def test_the_evidence_has_the_status_and_the_output(boot):
    folder = f"boot/{boot.aws.instance.id}"
    assert json.loads(boot.aws.s3.get("logs", f"{folder}/status.json"))["state"] == "failed"
    assert b"no such table" in boot.aws.s3.get("logs", f"{folder}/steps.log")


def test_the_steps_after_the_failure_are_skipped(boot):
    states = [step["state"] for step in boot.host.status()["steps"]]
    assert states == ["succeeded"] * 20 + ["failed"] + ["skipped"] * 20


def test_the_status_fits_one_screen(boot):
    assert len(boot.status.stdout.splitlines()) <= LINES_OF_A_SCREEN


@pytest.mark.parametrize(
    "text", ['step "migrate": exit 3', "no such table", "ABANDON", "FAILURE", "bootstrap-agent logs migrate"]
)
def test_the_status_explains_the_failure(boot, text):
    assert text in boot.status.stdout
