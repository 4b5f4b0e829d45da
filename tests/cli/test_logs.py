"""What a run writes to its log and its console, and what `logs` shows."""

import json
from typing import NamedTuple

import pytest
from harness import Host, Result

from agent.tools.simulator import SimulatedAws

NOISY = r"""steps: [{name: noisy, run: "printf '\\033[2J\\033[31mred\\n'"}]"""


class Boot(NamedTuple):
    host: Host
    result: Result


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    """One run, from stdin, of a step that prints escape codes."""
    with SimulatedAws() as aws:
        variables = {**aws.environment(), "AWS_EC2_METADATA_DISABLED": "true"}
        with Host(tmp_path_factory.mktemp("noisy"), variables) as host:
            yield Boot(host, host.agent("run", "-", input=NOISY))


def test_a_config_on_stdin_runs(noisy):
    assert noisy.result.code == 0, noisy.result.output


def test_the_log_has_an_event_in_json_on_each_line(noisy):
    events = [json.loads(line) for line in noisy.host.read_log().splitlines()]
    assert {"event": "step_succeeded", "step": "noisy", "level": "info"}.items() <= events[2].items()


def test_the_console_spells_out_escape_codes(noisy):
    assert "noisy | \\x1b[2Jred" in noisy.result.stderr
    assert "\x1b" not in noisy.result.output


def test_logs_spells_out_escape_codes(noisy):
    assert noisy.host.agent("logs").stdout == "==> noisy <==\n\\x1b[2Jred\n"


def test_logs_suggests_a_step_for_a_mistyped_name(noisy):
    assert 'did you mean "noisy"?' in noisy.host.agent("logs", "Noisy").stderr


def test_logs_follow_ends_with_the_run(offline):
    offline.start("steps: [{name: a, run: echo one; touch $WORK/begun}, {wait: WORK/go}, {name: b, run: echo two}]")
    offline.wait_for_file("begun")
    follower = offline.spawn("logs", "--follow")
    assert follower.stdout.readline() == b"==> a <==\n"
    (offline.work / "go").touch()
    assert follower.stdout.read() == b"one\n==> b <==\ntwo\n"
