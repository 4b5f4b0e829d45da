"""The CDK example, as it synthesises. `make check` runs this, as it needs Node.js."""

import datetime
import json
import os
import runpy
import sys
from pathlib import Path

import pytest
import yaml
from harness import until

from agent.durations import parse_duration
from agent.tools.simulator import Hook

EXAMPLE = Path(__file__).parents[2] / "examples/cdk"
ACCOUNT = "123456789012"
REGION = "us-east-1"
CONTEXT = {
    "image": "ami-0123456789abcdef0",
    "vpc": "vpc-0123456789abcdef0",
    "subnets": "subnet-0123456789abcdef0,subnet-0123456789abcdef1",
    "security_group": "sg-0123456789abcdef0",
}
HELD = 'until [ -e "$WORK/released" ]; do sleep 0.05; done; exit "$(cat "$WORK/code")"'


class Synthesised:
    """A stack as `cdk deploy` would find it."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.resources = json.loads((self.folder / "web.template.json").read_text())["Resources"]
        self.group_id, self.group = self.only("AWS::AutoScaling::AutoScalingGroup")

    def only(self, kind):
        [found] = [(name, each) for name, each in self.resources.items() if each["Type"] == kind]
        return found

    def deploy(self, aws):
        """Publishes the assets, and makes the stack and the role's policy. Returns the userdata."""
        for asset in json.loads((self.folder / "web.assets.json").read_text())["files"].values():
            [to] = asset["destinations"].values()
            aws.s3.put(to["bucketName"], to["objectKey"], (self.folder / asset["source"]["path"]).read_bytes())
        stack = aws.add_stack("web", self.group_id)
        values = {"AWS::Partition": "aws", "AWS::StackName": stack.name, "AWS::StackId": stack.id}
        aws.policy = resolved(self.only("AWS::IAM::Policy")[1]["Properties"]["PolicyDocument"], values)
        aws.instance.tags_in_imds = False
        data = self.only("AWS::EC2::LaunchTemplate")[1]["Properties"]["LaunchTemplateData"]
        return resolved(data["UserData"]["Fn::Base64"], values)

    @property
    def hook(self):
        [hook] = self.group["Properties"]["LifecycleHookSpecificationList"]
        assert hook["LifecycleTransition"] == "autoscaling:EC2_INSTANCE_LAUNCHING"
        return Hook(hook["LifecycleHookName"], "launch", hook["HeartbeatTimeout"], hook["DefaultResult"])


def resolved(node, values):
    """A reference to anything but `values`, such as the group, is an error."""
    if isinstance(node, list):
        return [resolved(each, values) for each in node]
    if not isinstance(node, dict):
        return node
    if "Ref" in node:
        return values[node["Ref"]]
    if "Fn::Join" in node:
        separator, parts = node["Fn::Join"]
        return separator.join(resolved(parts, values))
    return {key: resolved(value, values) for key, value in node.items()}


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    """The names in app.py, after `python app.py`. It runs in this process, so that CDK is loaded only once."""
    variables = {
        "CDK_OUTDIR": str(tmp_path_factory.mktemp("cdk.out", numbered=False)),
        "CDK_CONTEXT_JSON": json.dumps(CONTEXT),
        "CDK_DEFAULT_ACCOUNT": ACCOUNT,
        "CDK_DEFAULT_REGION": REGION,
        "CDK_VALIDATION": "false",  # it is slow, and cfn-lint follows
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        patch.syspath_prepend(EXAMPLE)
        yield runpy.run_path(str(EXAMPLE / "app.py"), run_name="__main__")


@pytest.fixture(scope="module")
def example(app):
    return Synthesised(app["app"].outdir)


@pytest.fixture(scope="module")
def synthesise(app, tmp_path_factory):
    """The example's stack, with another config."""

    def with_config(config, later_userdata=None):
        folder = tmp_path_factory.mktemp("app")
        (folder / "config.yaml").write_text(json.dumps(config))
        other = app["App"](outdir=str(folder / "out"), auto_synth=False, analytics_reporting=False)
        stack = app["Web"](other, "web", config=folder / "config.yaml", env=app["env"])
        if later_userdata:
            stack.group.add_user_data(later_userdata)
        return Synthesised(other.synth().directory)

    return with_config


@pytest.fixture(scope="module")
def harmless(synthesise):
    """The example's settings, around a step that is safe to run here and that reads a parameter."""
    config = yaml.safe_load((EXAMPLE / "config.yaml").read_text())
    return synthesise({**config, "steps": [{"run": HELD, "env": {"STAGE": "{{ ssm('/web/stage') }}"}}]})


def start(host, aws, userdata, code):
    aws.parameters.put("/web/stage", "prod")
    (host.work / "code").write_text(str(code))
    script = Path(host.config(userdata.encode(), "userdata"))
    script.chmod(0o755)
    return host.spawn(program=[script])


def denied(aws):
    return [call.action for call in aws.calls if call.denied]


def test_silence_fails_and_the_deadline_comes_first(example):
    signal = example.group["CreationPolicy"]["ResourceSignal"]
    update = example.group["UpdatePolicy"]["AutoScalingRollingUpdate"]
    deadline = parse_duration(yaml.safe_load((EXAMPLE / "config.yaml").read_text())["deadline"])

    assert example.hook.default_result == "ABANDON"
    assert int(signal["Count"]) == int(example.group["Properties"]["MinSize"]) == update["MinInstancesInService"]
    assert update["WaitOnResourceSignals"] is True
    assert deadline + 120 < min(parse_duration(signal["Timeout"]), parse_duration(update["PauseTime"]))


def test_it_needs_no_lookup_and_reports_no_usage(example):
    assert "missing" not in json.loads((example.folder / "manifest.json").read_text())
    assert "AWS::CDK::Metadata" not in [each["Type"] for each in example.resources.values()]


def test_the_role_has_what_policy_prints_and_this_stacks_configs_before_the_group_exists(example, host, aws):
    example.deploy(aws)
    scope = ["--account", ACCOUNT, "--region", REGION, "--group-tag", f"aws:cloudformation:stack-id={aws.stack.id}"]
    source = f"s3://cdk-hnb659fds-assets-{ACCOUNT}-{REGION}/web/HASH.yaml"
    printed = host.agent("policy", EXAMPLE / "config.yaml", "--source", source, *scope).stdout.replace("HASH", "*")

    def grants(policy):
        def listed(value):
            return value if isinstance(value, list) else [value]

        return [
            (each["Effect"], listed(each["Action"]), listed(each["Resource"]), each.get("Condition"))
            for each in policy["Statement"]
        ]

    assert grants(aws.policy) == grants(json.loads(printed))
    assert list(example.only("AWS::IAM::Role")[1]["Properties"]) == ["AssumeRolePolicyDocument"]
    assert example.only("AWS::IAM::Policy")[0] in example.group["DependsOn"]


def test_a_good_boot_holds_the_hook_and_then_succeeds(harmless, host, aws):
    userdata = harmless.deploy(aws)
    group = aws.add_group("web", [harmless.hook])
    aws.instance.pending_time -= datetime.timedelta(
        seconds=harmless.hook.heartbeat_timeout / 2
    )  # so that a heartbeat is due

    boot = start(host, aws, userdata, 0)
    until(lambda: group.heartbeats or denied(aws) or boot.poll() is not None)
    (host.work / "released").touch()
    output = boot.communicate()

    assert (boot.returncode, denied(aws), aws.stack.signals) == (0, [], ["SUCCESS"]), output
    assert group.heartbeats
    assert group.results == [(harmless.hook.name, "CONTINUE")]


@pytest.mark.parametrize("hook_is_open", [True, False], ids=["under the hook", "in service"])
def test_a_failing_boot_fails_the_stack_and_removes_the_instance(harmless, host, aws, hook_is_open):
    userdata = harmless.deploy(aws)
    group = aws.add_group("web", [harmless.hook], state=None if hook_is_open else "InService")
    (host.work / "released").touch()

    boot = start(host, aws, userdata, 3)
    output = boot.communicate()

    assert (boot.returncode, denied(aws), aws.stack.signals) == (1, [], ["FAILURE"]), output
    assert "exit 3" in host.published()["reason"]["message"]
    if hook_is_open:
        assert group.results == [(harmless.hook.name, "ABANDON")]
    else:
        assert group.health == ["Unhealthy"]


def test_an_old_launch_template_boots_its_own_config_under_the_new_role(synthesise, harmless, host, aws):
    old = synthesise({"steps": [{"run": "true"}]}).deploy(aws)
    new = harmless.deploy(aws)
    aws.add_group("web", [harmless.hook])
    (host.work / "released").touch()

    boot = start(host, aws, old, 3)
    output = boot.communicate()

    assert old != new
    assert (boot.returncode, denied(aws), aws.stack.signals) == (0, [], ["SUCCESS"]), output


def test_a_config_that_is_not_whole_stops_the_synthesis(synthesise):
    with pytest.raises(ValueError, match=r"(?s)no policy for .*config\.yaml.*common\.yaml"):
        synthesise({"include": ["common.yaml"], "steps": []})


def test_userdata_that_would_never_run_stops_the_synthesis(synthesise):
    with pytest.raises(RuntimeError, match="would never run"):
        synthesise({"steps": []}, later_userdata="echo late")
