"""Stores what a release leaves on the disk in each standing, and its fingerprints. The README says how to run it."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from harness import Host, released, until

from agent.tools.simulator import Fault, SimulatedAws

# Given on stdin, with $WORK for every path, so that the state names no directory of the recording machine.
STEPS = """
steps:
  - {name: first, run: echo first >> $WORK/ran; echo captured, capture: word}
  - {name: tolerated, run: exit 2, ignore_errors: true}
"""
FAILING = STEPS + "  - {name: migrate, run: exit 3}\n  - {name: last, run: echo last >> $WORK/ran}\n"
PHASES = """
on_boot: [{name: boot, run: echo boot >> $WORK/ran}]
on_service: [{name: serve, run: echo serve $WORD >> $WORK/ran, env: {WORD: "{{ vars.word }}"}}]
on_terminate: [{name: drain, run: echo drain $WHY >> $WORK/ran, env: {WHY: "{{ termination.cause }}"}}]
"""
HEALTH = "health: {check: {run: echo x >> $WORK/checks; test ! -e $WORK/down}, every: 0.1, failures: 2}\n"


def succeeded(host, aws, run):
    aws.add_group(hooks=released.HOOKS[:1])
    assert run(STEPS) == 0


def failed(host, aws, run):
    aws.add_group(hooks=released.HOOKS[:1])
    assert run(FAILING) == 1


def owing_success(host, aws, run):
    aws.add_group(hooks=released.HOOKS[:1])
    aws.inject(Fault("deny", "cloudformation"))
    assert run(STEPS) == 5


def owing_failure(host, aws, run):
    aws.add_group(hooks=released.HOOKS[:1])
    aws.inject(Fault("deny", "cloudformation"))
    aws.inject(Fault("deny", "autoscaling", "CompleteLifecycleAction"))
    assert run(FAILING) == 1


def warm_pool(host, aws, run):
    aws.add_group(hooks=released.HOOKS, warm_pool="Stopped")
    assert run(STEPS + PHASES) == 0


def watching(host, aws, run):
    aws.add_group(hooks=released.HOOKS)
    assert run(STEPS + PHASES + HEALTH) == 0
    until(lambda: len(host.lines("checks")) > 2)


def record_state(command, standing, destination):
    with tempfile.TemporaryDirectory() as directory, SimulatedAws() as aws:  # noqa: SIM117
        with Host(Path(directory), aws.environment()) as host:
            aws.add_stack()
            standing(host, aws, lambda config: host.agent("run", "-", input=config, program=[command]).code)
            host.cut_power()
            shutil.copytree(host.state, destination / "state")
            (destination / "status.json").write_text(host.agent("status", "--json", program=[command]).stdout)
    for reserve in destination.rglob("reserve"):
        reserve.write_bytes(b"")


def record_fingerprints(command, destination):
    with tempfile.TemporaryDirectory() as directory, SimulatedAws() as aws:  # noqa: SIM117
        with Host(Path(directory), aws.environment()) as host:
            released.put_inputs(aws)
            found = {path.name: released.fingerprint(host, aws, path, program=[command]) for path in released.EXAMPLES}
    destination.write_text(json.dumps(found, indent=2) + "\n")


def main(command, folder):
    for standing in (succeeded, failed, owing_success, owing_failure, warm_pool, watching):
        record_state(command, standing, Path(folder, standing.__name__.replace("_", "-")))
    record_fingerprints(command, Path(folder, "fingerprints.json"))


if __name__ == "__main__":
    main(*sys.argv[1:])
