"""The example stacks: their own userdata, config, hook and role, taken from the files that a user would deploy."""

import datetime
import json
import re
import shlex
from pathlib import Path
from typing import NamedTuple

import pytest
import yaml
from harness import until

from agent.durations import parse_duration
from agent.tools.simulator import Hook

EXAMPLES = Path(__file__).parents[2] / "examples"
CLOUDFORMATION, TERRAFORM, CODEDEPLOY = (EXAMPLES / name for name in ("cloudformation", "terraform", "codedeploy"))
NETWORK = ["ImageId=ami-1", "Subnets=subnet-1", "SecurityGroups=sg-1"]
HELD = 'until [ -e "$WORK/released" ]; do sleep 0.05; done'

# Answers as the AWS CLI would for a stack that takes the first config, and takes the second only with $TAKES_ANY.
AWS_CLI = r"""#!/bin/sh
echo "$*" >>"$WORK/calls"
case "$1 $2" in
    "cloudformation deploy")
        if [ ! -e "$WORK/events" ] || [ -n "$TAKES_ANY" ]; then
            echo "Received SUCCESS signal with UniqueId i-0a" >>"$WORK/events"
        else
            echo "Received FAILURE signal with UniqueId i-0b" >>"$WORK/events" && exit 255
        fi ;;
    "cloudformation describe-stack-events") tac "$WORK/events" ;;
    "cloudformation describe-stacks") echo web-group ;;
    "autoscaling describe-auto-scaling-instances") echo InService ;;
    "autoscaling describe-scaling-activities") echo "instance: i-0b. Lifecycle Action Completed with ABANDON Result" ;;
esac
"""


class Launch(NamedTuple):
    userdata: str
    policy: dict
    hook: Hook
    patience: float


def substituted(text, values):
    return re.sub(r"\$\{([^}]+)\}", lambda match: values[match[1]], text)


def template(values):
    """stack.yaml, with each !Ref and !Sub of these values resolved."""

    class Loader(yaml.SafeLoader):
        pass

    Loader.add_constructor("!Ref", lambda _, node: values.get(node.value))
    Loader.add_constructor("!Sub", lambda _, node: substituted(node.value, values))
    Loader.add_constructor("!GetAtt", lambda *_: None)
    return yaml.load((CLOUDFORMATION / "stack.yaml").read_text(), Loader)


def cloudformation_launch(aws, config, fingerprint="0a1b"):
    stack, instance = aws.add_stack("shop", "Group"), aws.instance
    pseudo = {"Partition": instance.partition, "Region": instance.region, "AccountId": instance.account}
    pseudo.update(StackName=stack.name, StackId=stack.id)
    values = {"ConfigBucket": "boot", "Fingerprint": fingerprint, **{f"AWS::{key}": pseudo[key] for key in pseudo}}
    resources = template(values)["Resources"]
    aws.s3.put("boot", f"shop/{fingerprint}.yaml", config.encode())
    group = resources[stack.resource]
    [hook] = group["Properties"]["LifecycleHookSpecificationList"]
    waits = [
        group["CreationPolicy"]["ResourceSignal"]["Timeout"],
        group["UpdatePolicy"]["AutoScalingRollingUpdate"]["PauseTime"],
    ]
    return Launch(
        resources["LaunchTemplate"]["Properties"]["LaunchTemplateData"]["UserData"]["Fn::Base64"],
        resources["Role"]["Properties"]["Policies"][0]["PolicyDocument"],
        Hook(hook["LifecycleHookName"], "launch", hook["HeartbeatTimeout"], hook["DefaultResult"]),
        min(map(parse_duration, waits)),
    )


def terraform_launch(aws, config):
    instance, main = aws.instance, (TERRAFORM / "main.tf").read_text()
    names = {"partition": instance.partition, "region": instance.region, "account": instance.account, "group": "shop"}
    hook = dict(re.findall(r'(\w+) += "?([^"\n]+)', re.search(r"initial_lifecycle_hook \{(.*?)\}", main, re.S)[1]))
    return Launch(
        substituted((TERRAFORM / "userdata.tftpl").read_text(), {"fingerprint": "0a1b", "config": config}),
        json.loads(substituted((TERRAFORM / "policy.json.tftpl").read_text(), names)),
        Hook(hook["name"], "launch", int(hook["heartbeat_timeout"]), hook["default_result"]),
        parse_duration(re.search(r'wait_for_capacity_timeout += "(.*)"', main)[1]),
    )


def with_steps(example, *commands):
    """The example's settings, around steps that are safe to run here."""
    config = yaml.safe_load((example / "config.yaml").read_text())
    return json.dumps({**config, "steps": [{"run": command} for command in commands]})


def executable(host, text, name):
    path = Path(host.config(text.encode(), name))
    path.chmod(0o755)
    return path


def with_aws_cli(host, script, *arguments, **variables):
    executable(host, AWS_CLI, "aws")
    path = f"{host.directory}:{host.env['PATH']}"
    return host.agent(*arguments, program=[CLOUDFORMATION / script], env={"PATH": path, **variables})


def assert_rehearsed(result, *heard):
    assert result.code == 0, result.output
    for text in ("nginx", *heard):
        assert text in result.stdout, result.stdout


def assert_silence_fails_and_the_deadline_comes_first(launch, example):
    assert launch.hook.default_result == "ABANDON"
    assert parse_duration(yaml.safe_load((example / "config.yaml").read_text())["deadline"]) + 120 < launch.patience


def test_the_cloudformation_userdata_boots_what_deploy_uploaded_for_it_even_after_a_later_deploy(host, aws):
    """A rollback launches the old userdata, once the broken config is in the bucket too."""
    config = CLOUDFORMATION / "config.yaml"
    deployed = with_aws_cli(host, "deploy.sh", "shop", "boot", config, *NETWORK)
    assert deployed.code == 0, deployed.output
    with_aws_cli(host, "deploy.sh", "shop", "boot", host.config(with_steps(CLOUDFORMATION, "exit 3")), *NETWORK)
    upload, deploy, later_upload, _ = map(str.split, host.lines("calls"))
    given = dict(word.split("=") for word in deploy[deploy.index("--parameter-overrides") + 1 :])
    launch = cloudformation_launch(aws, config.read_text(), given["Fingerprint"])
    [command] = launch.userdata.replace("\\\n", "").splitlines()[1:]
    _, _, _, source, *flags = shlex.split(command)
    objects = [f"--object={url}={file}" for *_, file, url in (upload, later_upload)]

    result = host.agent("rehearse", source, "--strict", *objects, "--", *flags)

    assert_rehearsed(result, "CONTINUE", "SUCCESS for Group in stack shop")
    assert_silence_fails_and_the_deadline_comes_first(launch, CLOUDFORMATION)
    for name, parameter in yaml.load((CLOUDFORMATION / "stack.yaml").read_text(), yaml.BaseLoader)[
        "Parameters"
    ].items():
        assert re.fullmatch(parameter.get("AllowedPattern", ".+"), given.get(name) or parameter["Default"]), name


def test_the_terraform_userdata_boots(host, aws):
    launch = terraform_launch(aws, (TERRAFORM / "config.yaml").read_text())

    result = host.agent("rehearse", executable(host, launch.userdata, "userdata"), "--strict")

    assert_rehearsed(result, "CONTINUE")
    assert_silence_fails_and_the_deadline_comes_first(launch, TERRAFORM)


def test_the_codedeploy_userdata_boots(host):
    assert_rehearsed(host.agent("rehearse", CODEDEPLOY / "config.yaml", "--strict"), "codedeploy")


@pytest.mark.parametrize(
    ("example", "launch_of"),
    [(CLOUDFORMATION, cloudformation_launch), (TERRAFORM, terraform_launch)],
    ids=["cfn", "tf"],
)
@pytest.mark.parametrize("hook_is_open", [True, False], ids=["success under the hook", "failure in service"])
def test_the_role_is_enough(host, aws, example, launch_of, hook_is_open):
    launch = launch_of(aws, with_steps(example, HELD if hook_is_open else "exit 3"))
    aws.policy, aws.instance.tags_in_imds = launch.policy, False
    group = aws.add_group("shop", [launch.hook], state=None if hook_is_open else "InService")

    aws.instance.pending_time -= datetime.timedelta(
        seconds=launch.hook.heartbeat_timeout / 2
    )  # so that a heartbeat is due

    userdata = host.spawn(program=[executable(host, launch.userdata, "userdata")])
    if hook_is_open:
        until(lambda: group.heartbeats or any(call.denied for call in aws.calls))
        (host.work / "released").touch()
    output = userdata.communicate()

    assert [call.action for call in aws.calls if call.denied] == []
    if hook_is_open:
        assert (userdata.returncode, group.results) == (0, [(launch.hook.name, "CONTINUE")]), output
    else:
        assert (userdata.returncode, group.health) == (1, ["Unhealthy"]), output
    if aws.stack:
        assert aws.stack.signals == ["SUCCESS" if hook_is_open else "FAILURE"]


@pytest.mark.parametrize("code", [0, 1])
def test_the_codedeploy_gate_waits_for_the_boot_and_gives_its_verdict(offline, code):
    appspec = yaml.safe_load((CODEDEPLOY / "appspec.yml").read_text())
    hook = appspec["hooks"]["BeforeInstall"][0]
    script = CODEDEPLOY / hook["location"]
    gate = offline.spawn(program=[script])

    offline.start(with_steps(CODEDEPLOY, 'touch "$WORK/begun"', HELD, f"exit {code}"))
    offline.wait_for_file("begun")
    assert gate.poll() is None
    (offline.work / "released").touch()

    assert gate.wait() == code
    assert parse_duration(re.search(r"--timeout (\w+)", script.read_text())[1]) < hook["timeout"]
    assert all((CODEDEPLOY / entry["source"]).exists() for entry in appspec["files"])


@pytest.mark.parametrize(
    ("takes_any", "code", "last_words"), [("", 0, "PASSED"), ("yes", 1, "FAILED: the stack took a failing config")]
)
def test_the_smoke_test_judges_the_stack_and_always_deletes_it(host, takes_any, code, last_words):
    if takes_any:  # the other case gives the real agent the same two configs
        executable(host, "#!/bin/sh\necho 0a1b\n", "bootstrap-agent")

    result = with_aws_cli(host, "smoke-test.sh", *NETWORK, TAKES_ANY=takes_any)

    assert (result.code, last_words in result.output) == (code, True), result.output
    calls = host.lines("calls")
    name = calls[0].removeprefix("s3 mb s3://")
    assert calls[-3:] == [
        f"cloudformation delete-stack --stack-name {name}",
        f"cloudformation wait stack-delete-complete --stack-name {name}",
        f"s3 rb --force s3://{name}",
    ]
