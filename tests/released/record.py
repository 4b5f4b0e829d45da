"""Stores a release's state in each standing, its evidence and its fingerprints. The README says how to run it."""

import contextlib
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

from harness import Host, released, until
from harness.cloud_init import start_cloud_init

from agent.tools.simulator import Fault, SimulatedAws

# The configs are given on stdin, with $WORK for every path, so that the state names no directory of this machine.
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
COMPUTED_LIST = """
steps:
  - name: each
    run: echo $ITEM | tee -a $WORK/ran; while [ $ITEM = c -a -e $WORK/hold ]; do sleep 1; done
    env: {ITEM: "{{ item }}"}
    each: "{{ ['a', 'a', 'c', 'a', 'd'] }}"
    capture: said
    retries: 1
  - {name: last, run: echo $SAID >> $WORK/ran, env: {SAID: "{{ vars.said | join }}"}}
"""
EVIDENCE = f"evidence: {{to: '{released.EVIDENCE}', successes: true}}\n"
# This writes what `shutdown -r +1` leaves for others to see.
ASK_FOR_REBOOT = r"""
folder=$BOOTSTRAP_AGENT_ROOT/run/systemd/shutdown
mkdir -p $folder
printf 'USEC=%s000000\nMODE=reboot\n' $(($(date +%s) + 60)) > $folder/scheduled
"""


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


def in_a_computed_list(host, command):
    """Two items have finished, and the third is running."""
    (host.work / "hold").touch()
    with open(host.config(COMPUTED_LIST)) as config:
        host.spawn("run", "-", stdin=config, program=[command])
    until(lambda: "c" in host.lines("ran"))


def awaiting_cloud_init(host, command):
    """The userdata has ended well and asked for a reboot, so the next boot's cloud-init decides."""
    start_userdata(host, command, ASK_FOR_REBOOT)
    until((host.state / "runs/launch/cloud-init.json").exists)


def cut_off(host, command):
    """The userdata is in the middle of its work."""
    start_userdata(host, command, "echo installing; sleep 600")
    until(lambda: [step["state"] for step in host.published()["steps"]] == ["running"])


def start_userdata(host, command, rest):
    host.config(STEPS + EVIDENCE)
    start_cloud_init(host, f"{command} run --after-cloud-init - < config.yaml\n{rest}")


@contextlib.contextmanager
def simulated_instance():
    with (
        tempfile.TemporaryDirectory() as directory,
        SimulatedAws() as aws,
        Host(Path(directory), aws.environment()) as host,
    ):
        yield host, aws


def record_state(command, standing, destination):
    with simulated_instance() as (host, aws):
        aws.add_stack()
        standing(host, aws, lambda config: host.agent("run", "-", input=config, program=[command]).code)
        cut_power_and_save(host, command, destination)


def record_computed_list(command, destination):
    with simulated_instance() as (host, _):
        in_a_computed_list(host, command)
        cut_power_and_save(host, command, destination)


def record_userdata(command, standing, destination):
    """Save the state between two boots, and then the evidence that the second boot uploads."""
    with simulated_instance() as (host, aws):
        aws.add_stack()
        aws.add_group(hooks=released.HOOKS[:1])
        aws.s3.create(released.BUCKET)
        standing(host, command)
        cut_power_and_save(host, command, destination)

        start_cloud_init(host, "true").wait()
        host.agent("resume", program=[command])
        until(lambda: aws.s3.keys(released.BUCKET, "boot/runs/"))
        save_bucket(host, aws, destination / "bucket")
        fleet = host.agent("fleet", destination.absolute() / "bucket/boot", "--json", program=[command])
        (destination / "fleet.json").write_text(fleet.stdout)


def cut_power_and_save(host, command, destination):
    host.cut_power()
    shutil.copytree(host.state, destination / "state")
    (destination / "status.json").write_text(host.agent("status", "--json", program=[command]).stdout)
    for reserve in destination.rglob("reserve"):
        reserve.write_bytes(b"")
    # A health check is stored with its environment, which tells of the recording machine.
    for request in destination.rglob("request.json"):
        text = request.read_text()
        text = text.replace(host.env["PATH"], "/usr/bin:/bin")
        text = text.replace(str(host.work), released.WORK)
        request.write_text(text)


def save_bucket(host, aws, destination):
    """Leave out what tells of the recording machine: the temporary root, and its mounts other than /."""
    for key in aws.s3.keys(released.BUCKET):
        text = aws.s3.get(released.BUCKET, key).decode()
        text = text.replace(str(host.root), "")
        text = re.sub(r"(?m)^/\S+ has \d+ of \d+ MiB free.*\n", "", text)
        path = destination / key
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def record_fingerprints(command, destination):
    with simulated_instance() as (host, aws):
        released.put_inputs(aws)
        fingerprints = {}
        for path in released.EXAMPLES:
            fingerprints[path.name] = released.fingerprint(host, aws, path, program=[command])
    destination.write_text(json.dumps(fingerprints, indent=2) + "\n")


def main(command, folder):
    for standing in (succeeded, failed, owing_success, owing_failure, warm_pool, watching):
        record_state(command, standing, Path(folder, standing.__name__.replace("_", "-")))
    for standing in (awaiting_cloud_init, cut_off):
        record_userdata(command, standing, Path(folder, standing.__name__.replace("_", "-")))
    record_computed_list(command, Path(folder, "in-a-computed-list"))
    record_fingerprints(command, Path(folder, "fingerprints.json"))


if __name__ == "__main__":
    main(*sys.argv[1:])
