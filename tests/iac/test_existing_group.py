"""A plain group with a plain script follows docs/existing-group.md, and its instances boot at each step."""

import json

import pytest
from cfnlint.api import ManualArgs, lint
from harness import until
from harness.verdicts import changes, reported
from iac.launches import REGION, boot, denied, join_group
from iac.page import BUCKET, EVIDENCE


@pytest.fixture(params=["cloudformation", "terraform", "typescript", "python"])
def steps(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["cloudformation", "typescript", "python"])
def templates(request):
    return request.getfixturevalue(request.param)


def launch(step, host, aws, *, app_exit_code):
    deployed = step.deploy(aws)
    group = join_group(aws, deployed)
    aws.s3.create(BUCKET)
    assert boot(host, deployed.userdata, app_exit_code=app_exit_code).wait() == 0
    assert (host.work / "started").exists()
    return group


def assert_any_stack_heard(aws, status):
    if aws.stack:
        assert until(lambda: aws.stack.signals) == [status]


@pytest.mark.parametrize(("app_exit_code", "would_have_failed"), [(0, 0), (3, 1)], ids=["good", "broken"])
def test_an_observed_boot_is_reported_and_changes_nothing(steps, host, aws, app_exit_code, would_have_failed):
    group = launch(steps["observe"], host, aws, app_exit_code=app_exit_code)
    reported(host)
    until(lambda: aws.s3.keys(BUCKET, "boot/runs/"))

    assert changes(aws) == []
    assert denied(aws) == []
    assert group.state == "InService"
    fleet = json.loads(host.agent("fleet", EVIDENCE, "--json", env=aws.user_credentials).stdout)
    assert fleet["report_only"] == 1
    assert fleet["would_have_failed"] == would_have_failed
    assert fleet["waiting_hooks"] == []


def test_once_enforced_a_broken_boot_is_marked_unhealthy(steps, host, aws):
    group = launch(steps["enforce"], host, aws, app_exit_code=3)

    assert until(lambda: group.health) == ["Unhealthy"]
    assert_any_stack_heard(aws, "FAILURE")
    assert denied(aws) == []


def test_under_the_hook_a_broken_boot_is_abandoned(steps, host, aws):
    group = launch(steps["hook"], host, aws, app_exit_code=3)

    assert until(lambda: group.results) == [("bootstrap-launch", "ABANDON")]
    assert_any_stack_heard(aws, "FAILURE")
    assert denied(aws) == []


def test_under_the_hook_a_good_boot_enters_service(steps, host, aws):
    group = launch(steps["hook"], host, aws, app_exit_code=0)

    assert until(lambda: group.results) == [("bootstrap-launch", "CONTINUE")]
    assert_any_stack_heard(aws, "SUCCESS")
    assert group.state == "InService"
    assert denied(aws) == []


def test_the_script_gains_one_line_as_its_first_command(steps, aws):
    first_line, *rest = steps["plain"].deploy(aws).userdata.splitlines()

    lines = steps["hook"].deploy(aws).userdata.splitlines()

    assert lines == [first_line, f"bootstrap-agent run --after-cloud-init --evidence {EVIDENCE}", *rest]


def test_only_the_last_step_has_a_hook_and_silence_fails_it(steps, aws):
    assert steps["observe"].deploy(aws).hooks == []
    assert steps["enforce"].deploy(aws).hooks == []
    assert [hook.default_result for hook in steps["hook"].deploy(aws).hooks] == ["ABANDON"]


def test_the_stack_waits_only_once_the_agent_signals(templates):
    assert templates["observe"].rolling_update == templates["plain"].rolling_update
    assert "CreationPolicy" not in templates["observe"].group
    assert templates["enforce"].rolling_update["WaitOnResourceSignals"] is True


def test_the_group_keeps_its_id_and_its_properties(templates):
    plain = templates["plain"]
    last = templates["hook"]
    properties = dict(last.group["Properties"])
    del properties["LifecycleHookSpecificationList"]

    assert last.group_id == plain.group_id
    assert properties == plain.group["Properties"]


@pytest.mark.parametrize("step", ["observe", "hook"])
def test_cfn_lint_finds_nothing_new(templates, step):
    def rules_broken_by(template):
        return {match.rule.id for match in lint(template.path.read_text(), config=ManualArgs(regions=[REGION]))}

    assert rules_broken_by(templates[step]) <= rules_broken_by(templates["plain"])


def test_validate_passes_each_step(templates, offline):
    result = offline.agent("validate", *(templates[step].path for step in ("observe", "enforce", "hook")))

    assert result.code == 0, result.output
