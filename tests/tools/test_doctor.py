"""`doctor` finds what would break a boot, says how to mend it, and touches nothing."""

import json
import os
import time
from types import SimpleNamespace
from typing import NamedTuple

import boto3.session
import pytest

from agent.host import systemd
from agent.host.layout import Layout
from agent.tools.doctor import cloud, machine
from agent.tools.simulator import Fault, Hook

CONFIG = """
steps:
  - {fetch: s3://releases/app, to: /opt/app}
  - {file: /etc/app, content: "{{ secret('db') }} {{ ssm('/app/size', default=1) }}"}
"""


@pytest.fixture
def config(host, aws):
    aws.s3.put("releases", "app", b"app")
    aws.secrets.put("db", "correct-horse")
    return host.config(CONFIG)


class Problem(NamedTuple):
    state: str
    check: str
    detail: str


def run_doctor(agent, *arguments, **options):
    """Return the whole report, and those of its findings that are warnings or failures."""
    result = agent("doctor", "--json", *arguments, **options)
    report = json.loads(result.stdout)
    assert result.code == (0 if report["ok"] else 1)
    problems = [finding for finding in report["findings"] if finding["state"] in ("warning", "failed")]
    assert all(finding["fix"] for finding in problems)
    return report, [Problem(finding["state"], finding["check"], finding["detail"]) for finding in problems]


def test_a_sound_instance_passes_and_nothing_is_changed_or_signalled(host, fleet, config):
    fleet.parameters.put("/app/size", "2")

    result = host.agent("doctor", config)

    assert result.code == 0
    assert result.stderr == ""
    passed = {line.split()[1] for line in result.stdout.splitlines() if line.startswith("ok")}
    assert passed == {"imds", "credentials", "clock", "endpoints", "config", "permissions", "stack", "hooks", "disk"}
    assert not any(word in result.stdout for word in ("warning", "failed", "correct-horse"))
    assert all(
        call.action.startswith(("Describe", "Get", "Head", "List")) for call in fleet.calls if call.service != "imds"
    )
    assert fleet.group.state == "Pending:Wait"
    assert not host.root.exists()


def test_each_fault_is_found_with_its_fix(host, in_process, aws, config):
    aws.add_stack()
    hooks = [Hook("bootstrap-launch", default_result="CONTINUE"), Hook("theirs"), Hook("CodeDeploy-managed-x")]
    aws.add_group(hooks=hooks)
    aws.clock_offset = 600
    # This is how it is when the object's KMS key is denied: a HEAD still works.
    aws.inject(Fault("deny", "s3", "GetObject"))
    aws.inject(Fault("deny", "secretsmanager"))
    aws.inject(Fault("deny", "autoscaling", "DescribeAutoScalingGroups"))
    config = host.config(CONFIG + "signals: {lifecycle: {terminate_hook: drain}}")

    _, problems = run_doctor(in_process, config, env={"AWS_ENDPOINT_URL_CLOUDFORMATION": "http://127.0.0.1:9"})

    expected = [
        ("warning", "clock", "behind AWS's"),
        ("failed", "endpoints", "cloudformation: "),
        ("failed", "permissions", "cannot read s3://releases/app"),
        ("failed", "permissions", "cannot read secret db"),
        ("warning", "permissions", "ssm:/app/size does not exist"),
        ("warning", "permissions", "DescribeAutoScalingGroups is denied"),
        ("failed", "stack", "refused"),
        ("warning", "hooks", "bootstrap-launch defaults to CONTINUE"),
        ("warning", "hooks", "theirs is unclaimed"),
        ("failed", "hooks", "no hook matches drain"),
    ]
    assert len(problems) == len(expected), problems
    for problem, (state, check, text) in zip(problems, expected):
        assert problem.state == state, problems
        assert problem.check == check, problems
        assert text in problem.detail, problems


def test_it_shows_what_each_load_balancer_says(in_process, fleet):
    fleet.add_balancer(name="public").set_health(fleet.instance.id, "unhealthy", "Target.Timeout")
    fleet.add_balancer(name="old", kind="classic")
    fleet.inject(Fault("deny", "elasticloadbalancing", "DescribeInstanceHealth"))

    _, problems = run_doctor(in_process)

    assert [problem[:2] for problem in problems] == [("warning", "balancers")] * 2
    assert "target group public says: unhealthy: Target.Timeout" in problems[0].detail
    assert "lacks elasticloadbalancing:DescribeInstanceHealth" in problems[1].detail


def test_a_client_that_is_slow_to_load_fails_no_other_check(in_process, fleet, config, monkeypatch):
    fleet.parameters.put("/app/size", "2")
    load = boto3.session.Session.client

    def slowly(session, service, *arguments, **options):
        if service == "ssm":
            time.sleep(cloud.CALL_SECONDS + 0.5)
        return load(session, service, *arguments, **options)

    monkeypatch.setattr(boto3.session.Session, "client", slowly)

    _, problems = run_doctor(in_process, config, "--timeout", "2m")

    assert problems == []


def test_an_instance_with_no_role_is_told_what_it_cannot_find(in_process, fleet):
    fleet.instance.role = None
    fleet.instance.tags_in_imds = False

    _, problems = run_doctor(in_process)

    assert [problem[:2] for problem in problems] == [
        ("warning", "credentials"),
        ("failed", "stack"),
        ("failed", "hooks"),
    ]


def test_it_ends_when_imds_hangs_and_still_checks_the_machine(host, aws):
    aws.inject(Fault("hang", "imds"))

    report, problems = run_doctor(host.agent, "--timeout", "2")

    assert [problem[:2] for problem in problems] == [("failed", "imds")]
    states = {finding["check"]: finding["state"] for finding in report["findings"]}
    assert states["hooks"] == "skipped"
    assert states["disk"] == "ok"


def test_units_that_are_missing_masked_or_stale_are_found(tmp_path, monkeypatch):
    units = {tmp_path / f"{name}.service": b"wanted" for name in ("missing", "masked", "stale", "sound")}
    (tmp_path / "masked.service").symlink_to(os.devnull)
    (tmp_path / "stale.service").write_bytes(b"older")
    (tmp_path / "sound.service").write_bytes(b"wanted")
    monkeypatch.setattr(systemd, "wanted_units", lambda: units)
    monkeypatch.setattr(systemd, "is_running", lambda: False)

    findings = list(machine.check_units(SimpleNamespace(moved=False)))

    assert [finding.state for finding in findings] == ["warning", "failed", "warning", "warning"]
    for finding, text in zip(findings, ("missing", "masked", "stale", "systemd is not running")):
        assert text in finding.detail


@pytest.mark.parametrize(
    ("disk", "state"),
    [
        ({"f_bfree": 1, "f_bavail": 1}, "failed"),
        ({"f_bfree": 50, "f_bavail": 50}, "warning"),
        ({"f_ffree": 0}, "failed"),
        ({"f_flag": os.ST_RDONLY}, "failed"),
    ],
)
def test_a_disk_that_cannot_hold_the_state_is_found(tmp_path, monkeypatch, disk, state):
    sound = {"f_bfree": 900, "f_bavail": 900, "f_frsize": 1 << 20, "f_flag": 0, "f_files": 9, "f_ffree": 9}
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(**{**sound, **disk}))

    assert [finding.state for finding in machine.check_disk(Layout(str(tmp_path)))] == [state]
