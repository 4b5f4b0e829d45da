"""The example stacks boot, with the userdata, config, hook and role from the files that a user would deploy."""

import datetime
import json
import re
import shlex
from pathlib import Path
from typing import NamedTuple

import pytest
import yaml
from harness import until
from harness.userdata import LINE

from agent.durations import parse_duration
from agent.tools.simulator import Hook

EXAMPLES = Path(__file__).parents[2] / "examples"
CLOUDFORMATION = EXAMPLES / "cloudformation"
TERRAFORM = EXAMPLES / "terraform"
CODEDEPLOY = EXAMPLES / "codedeploy"
NETWORK = ["ImageId=ami-1", "VpcId=vpc-1", "Subnets=subnet-1,subnet-2"]
# A boot's deadline must leave this long for the instance to start, and for the verdict to arrive.
MARGIN_SECONDS = 120
HELD = 'until [ -e "$WORK/released" ]; do sleep 0.05; done'

# This answers as the AWS CLI would for a stack that takes the first config, and the second only with $TAKES_ANY.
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
    timeout: float  # How long the stack waits for the instance.


def substituted(text, values):
    return re.sub(r"\$\{([^}]+)\}", lambda match: values[match[1]], text)


def template(values):
    """Return stack.yaml, with each !Ref and !Sub of these values resolved."""

    class Loader(yaml.SafeLoader):
        pass

    Loader.add_constructor("!Ref", lambda _, node: values.get(node.value))
    Loader.add_constructor("!Sub", lambda _, node: substituted(node.value, values))
    Loader.add_constructor("!GetAtt", lambda *_: None)
    return yaml.load((CLOUDFORMATION / "stack.yaml").read_text(), Loader)


def cloudformation_launch(aws, config, fingerprint="0a1b"):
    stack = aws.add_stack("shop", "Group")
    values = {
        "ConfigBucket": "boot",
        "Fingerprint": fingerprint,
        "AWS::Partition": aws.instance.partition,
        "AWS::Region": aws.instance.region,
        "AWS::AccountId": aws.instance.account,
        "AWS::StackName": stack.name,
        "AWS::StackId": stack.id,
    }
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
    instance = aws.instance
    names = {"partition": instance.partition, "region": instance.region, "account": instance.account, "group": "shop"}
    main = (TERRAFORM / "main.tf").read_text()
    hook_block = re.search(r"(?s)initial_lifecycle_hook \{(.*?)\}", main)[1]
    hook = dict(re.findall(r'(\w+) += "?([^"\n]+)', hook_block))
    return Launch(
        substituted((TERRAFORM / "userdata.tftpl").read_text(), {"fingerprint": "0a1b", "config": config}),
        json.loads(substituted((TERRAFORM / "policy.json.tftpl").read_text(), names)),
        Hook(hook["name"], "launch", int(hook["heartbeat_timeout"]), hook["default_result"]),
        parse_duration(re.search(r'wait_for_capacity_timeout += "(.*)"', main)[1]),
    )


def with_steps(example, *commands):
    """Return the example's settings, around steps that are safe to run here."""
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
    config = yaml.safe_load((example / "config.yaml").read_text())
    assert parse_duration(config["deadline"]) + MARGIN_SECONDS < launch.timeout


def parameters_given(deploy_call):
    words = deploy_call.split()
    start = words.index("--parameter-overrides") + 1
    return dict(word.split("=") for word in words[start:])


def object_flag(upload_call):
    """Return the flag that gives a rehearsal what `aws s3 cp` uploaded."""
    *_, file, url = upload_call.split()
    return f"--object={url}={file}"


def test_the_cloudformation_userdata_boots_what_deploy_uploaded_for_it_even_after_a_later_deploy(host, aws):
    """A rollback launches the old userdata, once the broken config is in the bucket too."""
    config = CLOUDFORMATION / "config.yaml"
    deployed = with_aws_cli(host, "deploy.sh", "shop", "boot", config, *NETWORK)
    assert deployed.code == 0, deployed.output
    with_aws_cli(host, "deploy.sh", "shop", "boot", host.config(with_steps(CLOUDFORMATION, "exit 3")), *NETWORK)
    upload, deploy, later_upload, _ = host.lines("calls")
    launch = cloudformation_launch(aws, config.read_text(), parameters_given(deploy)["Fingerprint"])
    [command] = launch.userdata.replace("\\\n", "").splitlines()[1:]
    _, _, _, source, *flags = shlex.split(command)
    objects = [object_flag(upload), object_flag(later_upload)]

    result = host.agent("rehearse", source, "--strict", *objects, "--", *flags)

    assert_rehearsed(result, "CONTINUE", "SUCCESS for Group in stack shop")
    assert_silence_fails_and_the_deadline_comes_first(launch, CLOUDFORMATION)


def test_the_cloudformation_stack_fits_its_config(offline):
    stack = CLOUDFORMATION / "stack.yaml"
    config = CLOUDFORMATION / "config.yaml"

    assert offline.agent("validate", stack, "--config", config) == (0, f"{config}: valid\n{stack}: valid\n", "")


def test_the_cloudformation_stack_fits_the_one_line(offline):
    text, count = re.subn(r"exec bootstrap-agent run .*\n.*", LINE, (CLOUDFORMATION / "stack.yaml").read_text())
    assert count == 1
    stack = offline.config(text.encode(), "stack.yaml")

    assert offline.agent("validate", stack) == (0, f"{stack}: valid\n", "")


def test_the_cloudformation_role_finds_a_stack_that_the_userdata_does_not_name(host, aws):
    launch = cloudformation_launch(aws, with_steps(CLOUDFORMATION, "true"))
    without_names, _, _ = launch.userdata.partition("--stack")

    userdata = start_under_its_role(host, aws, launch._replace(userdata=without_names), group_state=None)
    output = userdata.communicate()

    assert denied_actions(aws) == []
    assert aws.stack.signals == ["SUCCESS"], output


def test_deploy_gives_the_stack_parameters_that_it_accepts(host):
    with_aws_cli(host, "deploy.sh", "shop", "boot", CLOUDFORMATION / "config.yaml", *NETWORK)

    _, deploy = host.lines("calls")
    given = parameters_given(deploy)
    stack = yaml.load((CLOUDFORMATION / "stack.yaml").read_text(), yaml.BaseLoader)
    for name, parameter in stack["Parameters"].items():
        value = given.get(name) or parameter["Default"]
        assert re.fullmatch(parameter.get("AllowedPattern", ".+"), value), name


def test_the_terraform_userdata_boots(host, aws):
    launch = terraform_launch(aws, (TERRAFORM / "config.yaml").read_text())

    result = host.agent("rehearse", executable(host, launch.userdata, "userdata"), "--strict")

    assert_rehearsed(result, "CONTINUE")
    assert_silence_fails_and_the_deadline_comes_first(launch, TERRAFORM)


def test_the_codedeploy_userdata_boots(host):
    assert_rehearsed(host.agent("rehearse", CODEDEPLOY / "config.yaml", "--strict"), "codedeploy")


each_stack = pytest.mark.parametrize(
    ("example", "launch_of"),
    [(CLOUDFORMATION, cloudformation_launch), (TERRAFORM, terraform_launch)],
    ids=["cloudformation", "terraform"],
)


def start_under_its_role(host, aws, launch, group_state, has_balancer=False):
    aws.policy = launch.policy
    aws.instance.tags_in_imds = False
    aws.add_group("shop", [launch.hook], state=group_state)
    if has_balancer:
        aws.add_balancer()
    # The instance is made older, so that a heartbeat is due.
    aws.instance.pending_time -= datetime.timedelta(seconds=launch.hook.heartbeat_timeout / 2)
    return host.spawn(program=[executable(host, launch.userdata, "userdata")])


def denied_actions(aws):
    return [call.action for call in aws.calls if call.denied]


@each_stack
def test_the_role_is_enough_for_a_success_under_the_hook(host, aws, example, launch_of):
    launch = launch_of(aws, with_steps(example, HELD))

    userdata = start_under_its_role(host, aws, launch, group_state=None)
    until(lambda: aws.group.heartbeats or denied_actions(aws))
    (host.work / "released").touch()
    output = userdata.communicate()

    assert denied_actions(aws) == []
    assert userdata.returncode == 0, output
    assert aws.group.results == [(launch.hook.name, "CONTINUE")]
    if aws.stack:
        assert aws.stack.signals == ["SUCCESS"]


def test_the_cloudformation_role_is_enough_to_wait_for_the_balancer(host, aws):
    launch = cloudformation_launch(aws, with_steps(CLOUDFORMATION, "true"))
    start_under_its_role(host, aws, launch, group_state=None, has_balancer=True)
    [balancer] = aws.balancers

    until(lambda: any(call.action == "DescribeTargetHealth" and call.status for call in aws.calls))
    assert aws.stack.signals == []
    balancer.set_health(aws.instance.id, "healthy")

    assert until(lambda: aws.stack.signals) == ["SUCCESS"]
    assert denied_actions(aws) == []


@each_stack
def test_the_role_is_enough_for_a_failure_in_service(host, aws, example, launch_of):
    launch = launch_of(aws, with_steps(example, "exit 3"))

    userdata = start_under_its_role(host, aws, launch, group_state="InService")
    output = userdata.communicate()

    assert denied_actions(aws) == []
    assert userdata.returncode == 1, output
    assert aws.group.health == ["Unhealthy"]
    if aws.stack:
        assert aws.stack.signals == ["FAILURE"]


def codedeploy_appspec():
    return yaml.safe_load((CODEDEPLOY / "appspec.yml").read_text())


def codedeploy_gate():
    return codedeploy_appspec()["hooks"]["BeforeInstall"][0]


@pytest.mark.parametrize("code", [0, 1])
def test_the_codedeploy_gate_waits_for_the_boot_and_gives_its_verdict(offline, code):
    script = CODEDEPLOY / codedeploy_gate()["location"]
    gate = offline.spawn(program=[script])

    offline.start(with_steps(CODEDEPLOY, 'touch "$WORK/begun"', HELD, f"exit {code}"))
    offline.wait_for_file("begun")
    assert gate.poll() is None
    (offline.work / "released").touch()

    assert gate.wait() == code


def test_the_codedeploy_gate_gives_up_before_codedeploy_does():
    gate = codedeploy_gate()
    script = (CODEDEPLOY / gate["location"]).read_text()
    own_timeout = re.search(r"--timeout (\w+)", script)[1]
    assert parse_duration(own_timeout) < gate["timeout"]


def test_every_file_of_the_appspec_exists():
    for entry in codedeploy_appspec()["files"]:
        assert (CODEDEPLOY / entry["source"]).exists()


@pytest.mark.parametrize(
    ("takes_any", "code", "last_words"), [("", 0, "PASSED"), ("yes", 1, "FAILED: the stack took a failing config")]
)
def test_the_smoke_test_judges_the_stack_and_always_deletes_it(host, takes_any, code, last_words):
    if takes_any:  # The other case gives the real agent the same two configs.
        executable(host, "#!/bin/sh\necho 0a1b\n", "bootstrap-agent")

    result = with_aws_cli(host, "smoke-test.sh", *NETWORK, TAKES_ANY=takes_any)

    assert result.code == code, result.output
    assert last_words in result.output, result.output
    calls = host.lines("calls")
    name = calls[0].removeprefix("s3 mb s3://")
    assert calls[-3:] == [
        f"cloudformation delete-stack --stack-name {name}",
        f"cloudformation wait stack-delete-complete --stack-name {name}",
        f"s3 rb --force s3://{name}",
    ]
