"""The two constructs and the example, as they synthesise."""

import datetime
import json
import re
import shlex
from pathlib import Path

import pytest
import yaml
from cfnlint.api import ManualArgs, lint
from harness import until
from iac.cdk_apps import EXAMPLE, TYPESCRIPT
from iac.cdk_cases import ACCEPTED, AWKWARD_FLAGS, CONFIGS, LATER, REFUSED, SHAPES
from iac.launches import IN_ACCOUNT, REGION, denied, grants, join_group, printed_statements
from iac.page import EVIDENCE
from iac.stacks import Synthesised

from agent.durations import parse_duration
from agent.userdata.parts import split_userdata

LINE = "bootstrap-agent run --after-cloud-init"


@pytest.fixture(params=["typescript_out", "python_out"])
def out(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def case(typescript_out):
    """The first test shows that what holds for these holds for the Python construct too."""
    return lambda name: Synthesised(typescript_out / name)


@pytest.fixture(scope="module")
def example(python_out):
    return Synthesised(python_out / "example")


def of_this_stack(aws):
    return [*IN_ACCOUNT, "--group-tag", f"aws:cloudformation:stack-id={aws.stack.id}"]


@pytest.mark.parametrize("name", ["observe", "enforce", "hook", *ACCEPTED])
def test_both_constructs_make_the_same_template(typescript_out, python_out, name):
    assert Synthesised(python_out / name).resources == Synthesised(typescript_out / name).resources


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_work_stops_the_synthesis(out, name):
    _, explanation = REFUSED[name]

    assert re.search(explanation, (out / name / "error").read_text())


def test_no_app_needs_a_lookup(out):
    manifests = [json.loads(path.read_text()) for path in out.glob("*/manifest.json")]

    assert len(manifests) > len(ACCEPTED)
    assert [manifest["missing"] for manifest in manifests if "missing" in manifest] == []


def test_both_packages_have_the_agents_version(offline):
    version = json.loads((TYPESCRIPT / "package.json").read_text())["version"]

    assert f'version = "{version}"' in (TYPESCRIPT.parent / "python/pyproject.toml").read_text()
    assert version in offline.agent("--version").stdout


@pytest.mark.parametrize("name", SHAPES)
def test_the_line_comes_first_wherever_the_userdata_is_kept(case, aws, name):
    assert case(name).deploy(aws).userdata.splitlines() == ["#!/bin/bash", LINE, *LATER]


def test_in_multipart_userdata_the_line_is_the_script_that_runs_first(case, aws):
    parts = split_userdata(case("multipart").deploy(aws).userdata.encode())

    scripts = [part.data.decode().splitlines() for part in sorted(parts, key=lambda part: part.name)]

    assert scripts == [["#!/bin/sh", LINE], ["#!/bin/bash", *LATER]]


def test_flags_reach_the_agent_as_they_were_written(case, aws):
    _, line = case("flags").deploy(aws).userdata.splitlines()

    assert shlex.split(line) == [*LINE.split(), *AWKWARD_FLAGS]


def test_without_a_config_the_role_has_what_policy_prints(case, host, aws):
    launch = case("hook").deploy(aws)

    assert grants(launch.statements) == grants(printed_statements(host, *of_this_stack(aws), "--evidence", EVIDENCE))


def test_with_a_config_the_role_has_what_policy_prints_for_every_version_of_it(case, host, aws):
    launch = case("config").deploy(aws)
    source = re.sub(r"\w{64}", "HASH", re.search(r"s3://\S+", launch.userdata)[0])

    printed = printed_statements(host, host.config(CONFIGS["held.yaml"]), "--source", source, *of_this_stack(aws))

    assert grants(launch.statements) == grants(json.loads(json.dumps(printed).replace("HASH", "*")))


@pytest.mark.parametrize("name", ["observe", "config"])
def test_the_group_waits_for_the_policy(case, name):
    stack = case(name)
    policy_id, _ = stack.only("AWS::IAM::Policy")

    assert policy_id in stack.group["DependsOn"]


@pytest.mark.parametrize(
    ("name", "kept"),
    [
        ("config", 2),
        ("rolling", 2),
        ("rolling-full", 3),
        ("rolling-from-none", 1),
        ("rolling-keeps-none", 0),
        ("rolling-spot", None),
    ],
)
def test_a_rolling_update_keeps_instances_in_service_unless_it_may_not(case, name, kept):
    assert case(name).rolling_update.get("MinInstancesInService") == kept


@pytest.mark.parametrize("name", ["own-template", "config-replacing", "config-observed"])
def test_a_group_keeps_its_way_of_updating(case, name):
    assert case(name).rolling_update is None


@pytest.mark.parametrize(("name", "count"), [("own-template", 2), ("own-signals", 1)])
def test_a_new_group_waits_for_its_own_count_or_else_for_each_instance(case, name, count):
    assert int(case(name).group["CreationPolicy"]["ResourceSignal"]["Count"]) == count


def start(host, aws, userdata, code):
    aws.parameters.put("/web/stage", "prod")
    (host.work / "code").write_text(str(code))
    script = Path(host.config(userdata.encode(), "userdata"))
    script.chmod(0o755)
    return host.spawn(program=[script])


def test_a_good_config_holds_the_hook_and_then_succeeds(case, host, aws):
    launch = case("config").deploy(aws)
    group = join_group(aws, launch)
    [hook] = launch.hooks
    # The instance is made older, so that a heartbeat is due.
    aws.instance.pending_time -= datetime.timedelta(seconds=hook.heartbeat_timeout / 2)

    boot = start(host, aws, launch.userdata, 0)
    until(lambda: group.heartbeats or denied(aws) or boot.poll() is not None)
    (host.work / "released").touch()
    output = boot.communicate()

    assert (boot.returncode, denied(aws), aws.stack.signals) == (0, [], ["SUCCESS"]), output
    assert group.heartbeats
    assert group.results == [(hook.name, "CONTINUE")]


def test_a_failing_config_fails_the_stack_and_is_abandoned(case, host, aws):
    launch = case("config").deploy(aws)
    group = join_group(aws, launch)
    (host.work / "released").touch()

    boot = start(host, aws, launch.userdata, 3)
    output = boot.communicate()

    assert (boot.returncode, denied(aws), aws.stack.signals) == (1, [], ["FAILURE"]), output
    assert "exit 3" in host.published()["reason"]["message"]
    assert group.results == [("bootstrap-launch", "ABANDON")]


@pytest.mark.parametrize(("own_commands", "code"), [("set -e", 0), ("(exit 7)", 7)])
def test_an_observed_config_leaves_the_script_its_own_exit_code_and_trap(case, host, aws, own_commands, code):
    launch = case("config-observed").deploy(aws)
    join_group(aws, launch)
    (host.work / "released").touch()
    trap = "trap 'echo $? > \"$WORK/trapped\"' EXIT"
    userdata = launch.userdata.replace("\n", f"\n{trap}\n{own_commands}\n", 1)

    output = start(host, aws, userdata, 3).communicate()

    assert "exit 3" in host.published()["reason"]["message"], output
    assert (host.work / "trapped").read_text() == f"{code}\n"


def test_an_old_launch_template_boots_its_own_config_under_the_new_role(case, host, aws):
    old = case("config-older").deploy(aws)
    new = case("config").deploy(aws)
    join_group(aws, new)

    boot = start(host, aws, old.userdata, 3)
    output = boot.communicate()

    assert old.userdata != new.userdata
    assert (boot.returncode, denied(aws), aws.stack.signals) == (0, [], ["SUCCESS"]), output


def test_the_role_cannot_read_the_config_of_another_stack(case, host, aws):
    other = case("config-elsewhere").deploy(aws)
    join_group(aws, case("config").deploy(aws))

    start(host, aws, other.userdata, 0)

    assert until(lambda: denied(aws) or aws.stack.signals)[0] == "GetObject"


def test_validate_has_no_warning_about_the_last_stage(case, offline):
    result = offline.agent("validate", *(case(name).path for name in ("hook", "multipart", "mixed-instances")))

    assert result.code == 0, result.output
    assert "warning" not in result.output


def test_the_examples_deadline_comes_before_its_stack_gives_up(example):
    deadline = parse_duration(yaml.safe_load((EXAMPLE / "config.yaml").read_text())["deadline"])
    creation = parse_duration(example.group["CreationPolicy"]["ResourceSignal"]["Timeout"])
    update = parse_duration(example.rolling_update["PauseTime"])

    assert deadline + 120 < min(creation, update)


def test_the_example_reports_no_usage(example):
    assert example.of_type("AWS::CDK::Metadata") == {}


def test_cfn_lint_passes_the_example(example):
    assert lint(example.path.read_text(), config=ManualArgs(regions=[REGION])) == []


def test_validate_passes_the_example(example, offline):
    result = offline.agent("validate", example.path)

    assert result.code == 0, result.output
