"""The module, planned and applied by the real provider against the state of groups that exist."""

import base64
import json
import shlex

import pytest
from iac.cdk_cases import AWKWARD_FLAGS
from iac.launches import IN_ACCOUNT, grants, printed_statements
from iac.page import EVIDENCE
from iac.tofu import Workspace, errors_in

INITIAL_HOOK = """
  initial_lifecycle_hook {
    name                 = "bootstrap-launch"
    lifecycle_transition = "autoscaling:EC2_INSTANCE_LAUNCHING"
    default_result       = "ABANDON"
  }
  launch_template {"""
LINE = "bootstrap-agent run --after-cloud-init"
GROUP_ARN = "arn:aws:autoscaling:us-east-1:123456789012:autoScalingGroup:1:autoScalingGroupName/web"


def encoded(text):
    return base64.b64encode(text.encode()).decode()


ACCEPTED = {
    "no_userdata": {},
    "flags": {"flags": AWKWARD_FLAGS},
    "crlf": {"user_data": encoded("#!/usr/bin/env bash\r\necho 'é ${x}'\r\n")},
}
# Each has what its error must say.
REFUSED = {
    "stage": ({"stage": "on"}, "observe, enforce or hook"),
    "group_name": ({"group_arn": "web"}, "not its name"),
    "report_only": ({"flags": ["--report-only"]}, "Set stage in place of --report-only"),
    "evidence": ({"evidence": "acme-logs"}, "s3://BUCKET/PREFIX/"),
    "not_encoded": ({"user_data": "#!/bin/sh\ntrue\n"}, "in base64"),
    "cloud_config": ({"user_data": encoded("#cloud-config\n")}, "user_data_part"),
    "own_line": ({"user_data": encoded("#!/bin/sh\nbootstrap-agent run\n")}, "already calls"),
}


def assert_nothing_is_replaced(actions):
    lost = [address for address, action in actions.items() if action not in ("create", "update")]
    assert lost == []


@pytest.mark.parametrize("step", ["role", "observe", "enforce", "hook"])
def test_no_step_replaces_anything(rollout, step):
    assert rollout.actions[step]
    assert_nothing_is_replaced(rollout.actions[step])


def test_an_initial_lifecycle_hook_fails_that_check(rollout):
    files = dict(rollout.files["back"])
    files["main.tf"] = files["main.tf"].replace("\n  launch_template {", INITIAL_HOOK)

    actions = rollout.workspace.plan(files)

    assert actions["aws_autoscaling_group.web"] == "replace"
    with pytest.raises(AssertionError):
        assert_nothing_is_replaced(actions)


@pytest.mark.parametrize(
    ("step", "resource", "action"),
    [
        ("role", "aws_iam_role_policy.agent", "create"),
        ("hook", "aws_autoscaling_lifecycle_hook.launch[0]", "create"),
        ("back", "aws_autoscaling_lifecycle_hook.launch[0]", "delete"),
    ],
)
def test_the_role_and_the_hook_come_and_go_by_themselves(rollout, step, resource, action):
    assert rollout.actions[step] == {
        f"module.bootstrap.{resource}": action,
        f"module.api_bootstrap.{resource}": action,
    }


def test_a_group_that_a_module_makes_gets_the_same_userdata_and_hook(rollout):
    for step, web in rollout.web.items():
        api = rollout.api[step]
        assert api.launch.userdata == web.launch.userdata
        assert api.launch.hooks == web.launch.hooks


def test_the_role_has_what_policy_prints(rollout, offline):
    printed = printed_statements(offline, *IN_ACCOUNT, "--group", "web", "--evidence", EVIDENCE)

    assert grants(rollout.web["hook"].launch.statements) == grants(printed)


def module_calls(calls):
    """Return a file that calls the module once for each entry, with those settings, and outputs what it gives."""
    usual = {"source": "./bootstrap-agent/packaging/terraform", "stage": "hook", "group_arn": GROUP_ARN, "role": "web"}
    modules = {name: {**usual, **settings} for name, settings in calls.items()}
    outputs = {name: {"value": f"${{module.{name}}}"} for name in calls}
    return {"calls.tf.json": json.dumps({"module": modules, "output": outputs}, indent=1)}


@pytest.fixture(scope="module")
def outputs(tmp_path_factory, moto_url):
    workspace = Workspace(tmp_path_factory.mktemp("accepted"), moto_url)
    assert errors_in(workspace.run("plan", module_calls(ACCEPTED), "-out=plan")) == []
    return {name: output["value"] for name, output in workspace.saved_plan()["planned_values"]["outputs"].items()}


@pytest.fixture(scope="module")
def errors(tmp_path_factory, moto_url):
    workspace = Workspace(tmp_path_factory.mktemp("refused"), moto_url)
    calls = {name: settings for name, (settings, _) in REFUSED.items()}
    return [error["detail"] for error in errors_in(workspace.run("plan", module_calls(calls)))]


@pytest.mark.parametrize(
    ("name", "script"),
    [
        ("no_userdata", f"#!/bin/sh\n{LINE}\n"),
        ("crlf", f"#!/usr/bin/env bash\r\n{LINE}\necho 'é ${{x}}'\r\n"),
    ],
)
def test_the_script_is_kept_as_it_was(outputs, name, script):
    assert outputs[name]["user_data"] == encoded(script)


def test_flags_reach_the_agent_as_they_were_written(outputs):
    _, line = outputs["flags"]["user_data_part"]["content"].splitlines()

    assert shlex.split(line) == [*LINE.split(), *AWKWARD_FLAGS]


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_setting_is_explained(errors, name):
    _, explanation = REFUSED[name]

    # Two of the settings break the same rule, so the errors are counted too.
    assert any(explanation in error for error in errors), errors
    assert len(errors) == len(REFUSED)
