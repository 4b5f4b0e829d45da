"""`policy` prints all that a boot needs and nothing more, as the simulated IAM judges it."""

import json

import pytest
from harness import until
from harness.examples import EXAMPLES

from agent.cli.inputs import names_off_instance
from agent.config.loader import Document
from agent.inputs.configs import read_config
from agent.tools.policy import Fleet, Policy
from agent.tools.simulator import policy as iam

CONFIG = """
include: [base.yaml]
evidence: s3://logs/boot/
vars: {stage: "{{ tag('Stage') }}"}
steps:
  - {fetch: "s3://releases/app-{{ ssm('/app/release') }}", to: WORK/app}
  - {fetch: s3://settings/conf/, to: WORK/conf, template: true}
  - {file: WORK/env, content: "{{ secret(vars.stage ~ '/db') }}"}
  - run: test ! -e $WORK/broken
"""


def policy_for(agent, aws, *arguments):
    result = agent("policy", *arguments, env=aws.user_credentials)
    assert result.code == 0, result.output
    return json.loads(result.stdout), result.stderr


def policy_of(config, **fleet):
    """Work out the policy in this process, for a config that needs nothing from AWS."""
    names = names_off_instance([], reads_values=False)
    loaded = read_config("web.yaml", names, lambda name: Document(name, json.dumps(config)))
    return Policy(loaded, names, Fleet(**fleet))


def by_sid(policy):
    return {statement["Sid"]: statement for statement in policy["Statement"]}


@pytest.fixture
def allowed_calls(monkeypatch):
    """The action, resource and condition keys of each call to which a statement of the role's policy applied."""
    calls = []
    statement_applies = iam.statement_applies

    def record(statement, *call):
        applies = statement_applies(statement, *call)
        if applies:
            calls.append(call)
        return applies

    monkeypatch.setattr(iam, "statement_applies", record)
    return calls


def unneeded_statements(policy, allowed_calls):
    """Return the Sid of each statement without which no call would have been denied."""
    # Asking again adds to the fixture's list, so this works on a copy.
    calls = list(allowed_calls)
    unneeded = []
    for statement in policy["Statement"]:
        others = [other for other in policy["Statement"] if other is not statement]
        if all(is_covered(call, others) for call in calls):
            unneeded.append(statement["Sid"])
    return unneeded


def is_covered(call, statements):
    return any(iam.statement_applies(statement, *call) for statement in statements)


def denied(aws):
    return [(call.action, call.params) for call in aws.calls if call.denied]


@pytest.fixture
def stocked(host, in_process, aws):
    aws.instance.region = "cn-north-1"
    aws.instance.tags_in_imds = False
    aws.add_stack()
    aws.add_group()
    aws.instance.tags["Stage"] = "prod"
    with open(host.config(CONFIG), "rb") as file:
        aws.s3.put("boot", "web/config.yaml", file.read())
    aws.s3.put("boot", "web/base.yaml", b"steps: []")
    host.config("steps: []", "base.yaml")
    aws.s3.put("releases", "app-7", b"seven")
    aws.s3.put("settings", "conf/app.conf", b"{{ ssm('/app/key:1') }}")
    aws.s3.create("logs")
    aws.parameters.put("/app/release", "7")
    aws.parameters.put("/app/key", "a-secure-string", secure=True)
    aws.secrets.put("prod/db", "correct-horse")
    scope = ["--region", "cn-north-1", "--account", aws.instance.account, "--group", "web-*"]
    scope += ["--group-tag", "aws:cloudformation:stack-name=web", "--source", "s3://boot/web/config.yaml"]
    aws.policy, aws.notes = policy_for(in_process, aws, "config.yaml", *scope)
    return aws


def test_a_boot_and_drift_need_no_more_even_for_the_next_release(host, in_process, stocked):
    assert host.agent("run", "s3://boot/web/config.yaml").code == 0
    assert in_process("drift").code == 0
    stocked.s3.put("releases", "app-8", b"eight")
    stocked.parameters.put("/app/release", "8")

    assert "added    s3://releases/app-8" in in_process("drift").stdout
    assert denied(stocked) == []
    assert stocked.stack.signals == ["SUCCESS"]
    assert stocked.group.results == [("bootstrap-launch", "CONTINUE")]


@pytest.mark.parametrize(
    "note", ["commands are not looked into", "kms:Decrypt", "kms:GenerateDataKey", "*/db has a wildcard"]
)
def test_the_notes_say_what_the_policy_cannot_cover(stocked, note):
    assert note in stocked.notes


def test_a_boot_really_fails_without_a_statement(host, stocked):
    stocked.policy["Statement"].remove(by_sid(stocked.policy)["ReadSecrets"])

    result = host.agent("run", "s3://boot/web/config.yaml")

    assert result.code == 1
    assert "error (access_denied)" in result.stderr
    # The second is asked for the fingerprint, once the secret could not be read.
    assert {action for action, _ in denied(stocked)} == {"GetSecretValue", "DescribeSecret"}


def test_a_failed_boot_needs_every_statement(host, stocked, allowed_calls):
    (host.work / "broken").touch()
    # With no hook to abandon, the instance has to be marked unhealthy.
    stocked.add_group(hooks=[])

    assert host.agent("run", "s3://boot/web/config.yaml").code == 1

    until(lambda: stocked.group.health == ["Unhealthy"])
    assert host.published_signals()["evidence"] == "delivered"
    assert denied(stocked) == []
    stocked.policy["Statement"].append({"Sid": "Spare", "Effect": "Allow", "Action": "s3:Delete*", "Resource": "*"})
    # Only a good boot asks the balancers.
    assert unneeded_statements(stocked.policy, allowed_calls) == ["AskTheBalancers", "Spare"]


@pytest.mark.parametrize(
    "example", [example for example in EXAMPLES if not example.replies], ids=lambda example: example.name
)
def test_each_example_can_read_and_signal_with_its_policy_and_needs_all_of_it(
    host, in_process, fleet, allowed_calls, example
):
    example.put_in(fleet)
    fleet.add_balancer()
    fleet.instance.tags_in_imds = False
    fleet.s3.put("acme-boot", "config.yaml", example.path.read_bytes())
    source = "s3://acme-boot/config.yaml"
    fleet.policy, _ = policy_for(
        in_process, fleet, source, "--region", fleet.instance.region, "--group", fleet.group.name
    )

    # Its steps would change this machine. `doctor` makes their reads, and a wrong flag fails a boot before any runs.
    checked = in_process("doctor", source)
    assert checked.code == 0, checked.stdout
    assert host.agent("run", source, "--no-such-flag").code == 2

    assert fleet.stack.signals == ["FAILURE"]
    assert denied(fleet) == []
    assert unneeded_statements(fleet.policy, allowed_calls) == []


def test_names_become_exact_resources_with_no_call_to_aws(host, in_process, aws):
    secret = "arn:aws-us-gov:secretsmanager:us-gov-east-1:999999999999:secret:shared"
    names = ["plain", "/a/b:label", "/aws/service/ami", "/aws/reference/secretsmanager/token"]
    config = {
        "signals": {"cloudformation": {"stack": "other", "resource": "Wait"}, "lifecycle": False},
        "on_failure": "keep",
        "vars": {"secret": f"{{{{ secret('{secret}') }}}}"},
        "on_terminate": [{"fetch": "s3://b-{{ instance.region }}/a*b?${c}", "to": "/a"}],
        "on_boot": [{"file": "/a", "content": f"{{{{ ssm('{name}') }}}}"} for name in names],
    }
    flags = ["--region", "us-gov-west-1", "--account", "111122223333", "--other-stack", "other"]

    policy, _ = policy_for(in_process, aws, host.config(config), *flags)

    assert aws.calls == []
    own = "us-gov-west-1:111122223333"
    assert {sid: statement["Resource"] for sid, statement in by_sid(policy).items()} == {
        "FindTheGroup": ["*"],
        "AskTheBalancers": ["*"],
        "SignalTheStack": [f"arn:aws-us-gov:cloudformation:{own}:stack/other/*"],
        "ReadObjects": ["arn:aws-us-gov:s3:::b-us-gov-west-1/a${*}b${?}${$}{c}"],
        "ReadParameters": [
            f"arn:aws-us-gov:ssm:{own}:parameter/a/b",
            f"arn:aws-us-gov:ssm:{own}:parameter/aws/reference/secretsmanager/token",
            f"arn:aws-us-gov:ssm:{own}:parameter/plain",
            "arn:aws-us-gov:ssm:us-gov-west-1::parameter/aws/service/ami",
        ],
        "ReadSecrets": [secret, f"{secret}-??????", f"arn:aws-us-gov:secretsmanager:{own}:secret:token-??????"],
    }
    assert by_sid(policy)["FindTheGroup"]["Action"] == [
        "autoscaling:DescribeAutoScalingGroups",
        "autoscaling:DescribeAutoScalingInstances",
    ]


def test_a_name_of_which_nothing_is_known_grants_nothing(host, in_process, aws):
    config = """
        steps:
          - {fetch: "{{ tag('Source') }}", to: /a}
          - {fetch: "s3://{{ tag('Bucket') }}/key", to: /a}
          - {file: /a, content: "{{ secret(tag('Secret')) }}"}
    """
    result = in_process("policy", host.config(config), "--no-group", "--imds-tags")

    assert result.code == 1
    assert list(by_sid(json.loads(result.stdout))) == ["FindTheGroup"]
    assert result.stderr.count("error: not covered") == 3
    assert "--var tag.Secret=VALUE" in result.stderr


def test_a_directory_bucket_gets_a_session_and_nothing_else():
    config = {
        "evidence": "s3://logs--use1-az4--x-s3/boot/",
        "steps": [{"fetch": f"s3://fast--use1-az4--x-s3/{key}", "to": "/a"} for key in ("k", "prefix/")],
    }
    policy = policy_of(config)

    in_s3 = [statement for statement in policy.statements if "s3" in statement["Action"][0]]
    session = ["s3express:CreateSession"]
    arn = "arn:aws:s3express:*:*:bucket/{}--use1-az4--x-s3"
    assert [(statement["Action"], statement["Resource"], statement.get("Condition")) for statement in in_s3] == [
        (session, [arn.format("fast")], {"StringEquals": {"s3express:SessionMode": "ReadOnly"}}),
        (session, [arn.format("logs")], None),
    ]
    assert policy.gaps == []


@pytest.mark.parametrize(
    "bucket",
    [
        "arn:aws:s3:eu-west-1:111122223333:accesspoint/boot",
        "arn:aws:s3::111122223333:accesspoint/mfzwi23gnjvgw.mrap",
        "boot-hrzrlukc5m36ft7okagglf3gmwluquse1b-s3alias",
        "boot-hrzrlukc5m36ft7okagglf3gmwluquse1b-ext-s3alias",
        "boot-hrzrlukc5m36ft7okagglf3gmwluquse1b--ol-s3",
        "boot-hrzrlukc5m36ft7okagglf3gmwluquse1b--op-s3",
        "boot--use1-az4--xa-s3",
    ],
)
def test_an_access_point_is_not_taken_for_a_bucket(bucket):
    policy = policy_of({"steps": []}, source=f"s3://{bucket}/web.yaml")
    assert [gap.error.message.split()[0] for gap in policy.gaps] == [bucket]
    assert "s3:" not in json.dumps(policy.document)


def test_a_version_that_a_parameter_names_needs_no_wildcard():
    policy = policy_of({"steps": [{"fetch": "s3://b/k?versionId={{ ssm('/release') }}", "to": "/a"}]})
    assert by_sid(policy.document)["ReadVersions"]["Resource"] == ["arn:aws:s3:::b/k"]
    assert not any("wildcard" in note for note in policy.notes)


def test_a_spot_instance_may_leave_only_the_balancers_that_are_named():
    unnamed = by_sid(policy_of({"steps": []}).document)
    named = by_sid(policy_of({"steps": []}, spot_balancers=("web",)).document)

    assert "Deregister" not in json.dumps(unnamed)
    assert named["LeaveTargetGroups"]["Resource"] == ["arn:aws:elasticloadbalancing:*:*:targetgroup/web/*"]
