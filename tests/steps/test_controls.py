"""A step's controls cover all of its work, and only its work."""

import sys

import pytest

from agent.tools.simulator import Fault

# The agent, on a disk that takes longer to sync than a step's timeout and the wait for a stuck step together.
SLOW_SYNC = """
import runpy, time
from agent.host import durable
durable.sync_disks = lambda: time.sleep(24)
runpy.run_module("agent", run_name="__main__")
"""
LOOKUPS = {
    "when": {"when": "ssm('/flag') | bool"},
    "each": {"each": "{{ [ssm('/flag')] }}"},
    "timeout": {"timeout": "{{ ssm('/flag') }}"},
}


def test_ignore_errors_covers_a_lookup_that_is_denied(host, aws):
    aws.inject(Fault("deny", "ssm"))
    steps = [{"name": name, "run": "true", "ignore_errors": True, **keys} for name, keys in LOOKUPS.items()]

    done = host.succeed({"steps": steps})

    assert [(step["reason"]["code"], step["ignored"]) for step in done.values()] == [("access_denied", True)] * 3


def test_timeout_covers_a_lookup_that_hangs(host, aws):
    aws.inject(Fault("hang", "ssm"))
    steps = [{"run": "true", "timeout": 1, "ignore_errors": True, **LOOKUPS[name]} for name in ("when", "each")]

    host.fail({"steps": [*steps, {"run": "false"}]})  # A success would go on to look up its inputs.

    assert [step["reason"]["code"] for step in host.published()["steps"][:2]] == ["step_timeout"] * 2


@pytest.mark.parametrize("key", ["when", "each"])
def test_retries_cover_a_lookup_that_fails_at_first(host, aws, key):
    aws.parameters.put("/flag", "true")
    aws.inject(Fault("absent", "ssm", times=2))

    host.succeed({"steps": [{"run": "touch $WORK/ran", "retries": 2, "retry_delay": 0, **LOOKUPS[key]}]})

    assert (host.work / "ran").exists()


def test_the_agents_own_sync_does_not_count_against_a_timeout(offline):
    steps = offline.succeed(
        "steps: [{name: quick, run: 'true', timeout: 15}]", program=(sys.executable, "-c", SLOW_SYNC)
    )

    assert steps["quick"]["seconds"] > 24
