"""The examples and the demo work as their comments say."""

import re

import pytest
import yaml
from harness.examples import EXAMPLES, FOLDER, PASSWORD

ARN = "arn:aws:ecs:us-east-1:123456789012:container-instance/prod/0a1b"


def test_each_example_names_a_config_that_cannot_change_under_an_old_launch_template():
    files = [*FOLDER.glob("*.yaml"), FOLDER.parent / "cloud-init/script.sh", FOLDER.parent / "docs/getting-started.md"]
    for file in files:
        [address] = re.findall(r"bootstrap-agent run .*(s3://\S+)", file.read_text())
        assert address.endswith("/FINGERPRINT.yaml"), file


def test_the_example_that_stripes_disks_installs_mdadm_first():
    steps = yaml.safe_load((FOLDER / "ci-runner.yaml").read_text())["steps"]
    mount_index = [step.get("from") for step in steps].index("instance-store")
    earlier = steps[:mount_index]
    assert any("mdadm" in step.get("package", ()) for step in earlier)


def test_every_example_has_rehearsal_data():
    assert sorted(FOLDER.glob("*.yaml")) == sorted(example.path for example in EXAMPLES)


def test_every_example_is_valid(offline):
    paths = [*FOLDER.glob("*.yaml"), FOLDER / "demo/config.yaml"]
    assert offline.agent("validate", *paths).stdout.splitlines() == [f"{path}: valid" for path in paths]


def step_names(example):
    """Return the names of the steps that a rehearsal of the example must reach."""
    config = yaml.safe_load(example.path.read_text())
    steps = config.get("steps", []) + config.get("on_service", [])
    if example.lives:
        steps += config.get("on_terminate", [])
    return {step.get("name") or f"service {step['service']}" for step in steps}


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_an_example_rehearses_to_its_last_step(offline, example):

    result = offline.agent("rehearse", example.path, "--strict", *example.rehearsal_flags(offline.work))

    assert result.code == 0, result.output
    assert re.search(r"^  cloudformation +SUCCESS$", result.stdout, re.M)
    assert ("CONTINUE (bootstrap-terminate)" in result.stdout) == bool(example.lives)
    rehearsed = set(re.findall(r'would run step "(.*?)(?: \[.*\])?"', result.stdout))
    assert rehearsed - {"health check"} == step_names(example)
    assert PASSWORD not in result.output


def test_the_ecs_example_holds_the_hook_until_its_tasks_are_gone(offline):
    """The example's own drain is run against an `aws` command that reports two tasks and then none."""
    config = yaml.safe_load((FOLDER / "ecs-host.yaml").read_text())
    config["on_terminate"][-1]["every"] = 0.05
    drain = offline.config({key: config[key] for key in ("vars", "env", "on_terminate")})
    (offline.work / "aws").write_text(
        '#!/bin/sh\necho "$AWS_REGION $*" >>"$WORK/calls"\n'
        'case $2 in update-*) echo DRAINING;; *) echo $((4 - $(wc -l <"$WORK/calls")));; esac\n'
    )
    (offline.work / "aws").chmod(0o755)
    flags = ["--execute", "--life=scale-in", "--tag=Cluster=prod", f"--var=container_instance={ARN}"]

    result = offline.agent("rehearse", drain, *flags, env={"PATH": f"{offline.work}:{offline.env['PATH']}"})

    assert result.code == 0, result.output
    target = f"--cluster prod --container-instances {ARN}"
    update = f"us-east-1 ecs update-container-instances-state {target} --status DRAINING"
    describe = f"us-east-1 ecs describe-container-instances {target}"
    calls = [call.partition(" --query")[0] for call in offline.lines("calls")]
    assert calls == [update, describe, describe, describe]
    assert result.stdout.index("tasks left: 0") < result.stdout.index("CONTINUE for bootstrap-terminate")


def test_the_demo_shows_a_good_boot_then_a_failing_one_and_leaves_nothing(offline):
    before = sorted(FOLDER.rglob("*"))

    result = offline.agent(FOLDER / "demo/demo.sh", program=["sh"], env={"TMPDIR": str(offline.work)})

    assert result.code == 0, result.output
    good, failing = result.stdout.split("=== 2.")
    assert 'step "healthy" succeeded' in good
    assert re.search(r"cloudformation +SUCCESS\n +lifecycle +CONTINUE", good)
    assert "password authentication failed" in failing
    assert re.search(r"cloudformation +FAILURE\n +lifecycle +ABANDON", failing)
    assert "correct-horse" not in result.output
    assert "postgres://app:***@db/demo" in good
    assert offline.processes() == []
    assert list(offline.work.iterdir()) == []
    assert sorted(FOLDER.rglob("*")) == before
