"""`policy`, `doctor`, `validate`, `rehearse` and `fleet` know of --report-only."""

import json
import time

import pytest
from harness.userdata import LINE, script

from agent.state.boot_line import BootLine, stamp_of
from agent.tools.simulator import Hook

FLAG = "--report-only"
EVIDENCE = ["--evidence", "s3://logs/boot/"]
WAITING = "hook bootstrap-launch is left waiting by --report-only: delete the hook, or drop the flag"


@pytest.fixture
def policy(in_process, aws):
    writes = ["--other-stack", "other", "--spot-balancer", "web"]
    return json.loads(in_process("policy", FLAG, *EVIDENCE, *writes, env=aws.user_credentials).stdout)


def test_the_policy_allows_no_write_but_the_evidence(policy):
    actions = [action for statement in policy["Statement"] for action in statement["Action"]]

    assert [action for action in actions if ":Describe" not in action] == ["s3:PutObject"]


def test_the_policy_is_enough_for_a_report(host, fleet, policy):
    fleet.s3.create("logs")
    fleet.policy = policy

    host.fail("steps: [{run: exit 3}]", FLAG, *EVIDENCE)

    assert host.signals()["evidence"] == "delivered"
    assert [call.action for call in fleet.calls if call.status == 403] == []


@pytest.mark.parametrize(("hook", "state"), [("bootstrap-launch", "failed"), ("theirs", "ok")])
def test_doctor_fails_an_image_that_would_leave_a_hook_waiting(host, aws, in_process, hook, state):
    aws.add_group(hooks=[Hook(hook)])
    host.agent("install", FLAG)

    findings = json.loads(in_process("doctor", "--json").stdout)["findings"]

    assert [finding["state"] for finding in findings if finding["check"] == "hooks"] == [state]
    assert any("verdicts are not uploaded" in finding["detail"] for finding in findings)


@pytest.mark.parametrize(("flags", "warns"), [("", True), (" ".join(EVIDENCE), False), ("web.yaml", False)])
def test_validate_warns_of_reports_that_no_one_would_see(host, in_process, flags, warns):
    result = in_process("validate", host.config(script("set -e", f"{LINE} {FLAG} {flags}"), "userdata.sh"))

    assert result.code == 0
    assert ("add --evidence" in result.output) == warns


def test_a_rehearsal_of_a_broken_boot_tells_no_one(offline):
    userdata = offline.config(script("set -e", LINE, "true"), "userdata.sh")

    outcome = json.loads(offline.agent("rehearse", userdata, FLAG, "--fault", "script-fails", "--json").stdout)

    assert outcome["status"]["state"] == "failed"
    assert outcome["status"]["warnings"] == []
    assert outcome["instance_state"] == "InService"
    assert [listener for listener, heard in outcome["heard"].items() if heard] == ["codedeploy"]


@pytest.fixture
def show_fleet(offline):
    """Write a line for each mapping of fields, and return what `fleet` prints of them."""

    def show(boots, *flags):
        for number, fields in enumerate(boots):
            good = BootLine(stamp_of(time.time() - 60), f"i-{number:017x}", "launch", "succeeded", report_only=True)
            boot = good._replace(**fields)
            path = offline.work / boot.key
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(boot._asdict()))
        return offline.agent("fleet", offline.work, *flags).stdout

    return show


FAILED = {"state": "failed", "code": "step_failed", "message": "exit 3"}


def test_fleet_says_what_would_have_failed(show_fleet):
    shown = show_fleet([{}, {}, {}, FAILED])

    assert shown.startswith("1 of 4 runs would have failed")
    assert "1 x step_failed (1 report only): exit 3" in shown


def test_fleet_does_not_call_a_real_failure_a_report(show_fleet):
    shown = show_fleet([{}, FAILED, {**FAILED, "report_only": False}])

    assert shown.startswith("2 of 3 runs failed")
    assert "report only: 2 of the runs and 1 of the failures" in shown


def test_fleet_groups_the_warnings_of_good_boots_as_it_does_causes(show_fleet):
    slow_disks = [{"image": "ami-new", "warnings": [f"vol-0{n}a is slow", "vol-1b is slow"]} for n in range(3)]
    others = [{"image": "ami-old", "warnings": ["a unit failed"]}, {"image": "ami-old"}]

    report = json.loads(show_fleet([*slow_disks, *others, {**FAILED, "warnings": ["not of a good boot"]}], "--json"))

    assert [warning["count"] for warning in report["warnings"]] == [3, 1]
    assert report["warnings"][0]["shared"] == [{"trait": "image", "value": "ami-new", "count": 3, "share_of_rest": 0}]


def test_fleet_shows_a_waiting_hook_before_any_cause(show_fleet):
    shown = show_fleet([{"warnings": [WAITING]}, {**FAILED, "warnings": [WAITING]}])

    assert shown.count(WAITING) == 1
    assert shown.index(f"2 x ACT NOW: {WAITING}") < shown.index("step_failed")


def test_a_warning_cannot_drive_the_terminal_or_pass_for_a_cause(show_fleet):
    shown = show_fleet([{"warnings": ["\x1b[2J\n9 x fake"]}])

    assert "\x1b" not in shown
    assert "\n9 x fake" not in shown
