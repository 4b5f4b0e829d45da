"""`aws` steps against the simulator and its faults. tests/peers has those that need the rest of EC2."""

import json
import sys

import pytest

from agent.aws import operations
from agent.tools.simulator import Fault
from agent.tools.simulator.server import Reply, Server

SEND = {"aws": "ssm.SendCommand", "with": {"DocumentName": "a"}}


def answer_with(aws, *replies):
    """To the calls that are not simulated, in turn. The last is repeated."""
    left = list(replies)

    def fallback(*_):
        reply = left.pop(0) if left[1:] else left[0]
        return Reply(400 if "__type" in reply else 200, json.dumps(reply).encode())

    aws.fallback = fallback


def calls(aws, action):
    return [call.params for call in aws.calls if call.action == action]


@pytest.mark.parametrize("name", ["ec2.DescribeTags", "ec2.describe_tags", "ec2 describe-tags", "ec2:DescribeTags"])
def test_each_spelling_names_the_same_call(name):
    assert str(operations.find(name)) == "ec2.DescribeTags"


@pytest.mark.parametrize(
    ("name", "is_safe"),
    [
        *((name, True) for name in ("ec2.DescribeTags", "ec2.CreateTags", "ec2.RunInstances", "s3api.put-object")),
        *((name, False) for name in ("ec2.AllocateAddress", "sqs.SendMessage", "lambda.Invoke", "dynamodb.UpdateItem")),
    ],
)
def test_which_calls_may_be_repeated(name, is_safe):
    assert operations.find(name).is_safe_to_repeat(()) == is_safe


def test_a_conditional_write_whose_reply_is_lost_is_not_taken_for_a_lost_race(host, aws):
    aws.s3.create("locks")
    aws.inject(Fault("lose_reply", "s3", "PutObject", times=1))
    given = {"Bucket": "locks", "Key": "leader", "IfNoneMatch": "*"}

    reason = host.fail({"steps": [{"aws": "s3.PutObject", "with": given, "allow": "PreconditionFailed"}]})

    assert (reason["code"], len(calls(aws, "PutObject"))) == ("reply_lost", 1)


def test_a_reply_that_reports_a_failure_fails_the_step_unless_that_is_allowed(host, request):
    crashed = Server(
        "127.0.0.1", 0, lambda _: Reply(200, b'{"errorMessage": "no"}', {"X-Amz-Function-Error": "Unhandled"})
    )
    request.addfinalizer(crashed.close)
    host.env["AWS_ENDPOINT_URL_LAMBDA"] = f"http://127.0.0.1:{crashed.port}"
    invoke = {"aws": "lambda.Invoke", "with": {"FunctionName": "f"}}
    steps = [
        {**invoke, "allow": "FunctionError", "capture": "reply"},
        {"file": "WORK/a", "content": "{{ (vars.reply.Payload | from_json).errorMessage }}!"},
        invoke,
    ]

    assert "its reply has FunctionError" in host.fail({"steps": steps})["message"]
    assert host.lines("a") == ["no!"]


def test_pages_are_followed_and_a_capture_keeps_its_type(host, fleet):
    answer_with(fleet, {"Parameters": [{"Version": 1}], "NextToken": "more"}, {"Parameters": [{"Version": 2}]})
    fleet.inject(Fault("throttle", "ssm", times=1))
    call = {"aws": "ssm describe-parameters", "query": "Parameters[].Version", "capture": "found"}

    host.succeed({"steps": [call, {"file": "WORK/a", "content": "{{ vars.found | sum }} {{ instance.group }}"}]})

    assert host.lines("a") == ["3 web-group"]
    assert calls(fleet, "DescribeParameters") == [{}, {}, {"NextToken": "more"}]


def test_the_group_is_found_without_tags_and_its_absence_is_an_error(host, aws):
    step = {"file": "WORK/a", "content": "{{ instance.group }}"}
    assert "instance.group" in host.fail({"steps": [step]})["message"]

    aws.add_group(hooks=[])
    aws.instance.tags_in_imds = False
    host.succeed({"steps": [step]}, "--again")
    assert host.lines("a") == ["web-group"]


@pytest.mark.parametrize("fault", ["lose_reply", "error"])
def test_a_call_that_may_have_taken_effect_is_not_repeated(host, aws, fault):
    answer_with(aws, {})
    aws.inject(Fault(fault, "ssm", times=1))

    assert host.fail({"steps": [SEND]})["code"] == "reply_lost"
    assert len(calls(aws, "SendCommand")) == 1


def test_it_is_repeated_if_declared_safe_or_refused_or_under_the_same_token(host, aws):
    answer_with(aws, {})
    aws.inject(Fault("lose_reply", "ssm", "SendCommand", times=1))
    aws.inject(Fault("throttle", "ssm", "CancelCommand", times=1))
    aws.inject(Fault("lose_reply", "secretsmanager", times=1))
    cancel = {"aws": "ssm.CancelCommand", "with": {"CommandId": "a" * 36}}
    create = {"aws": "secretsmanager.CreateSecret", "with": {"Name": "a"}}

    host.succeed({"steps": [{**SEND, "idempotent": True}, cancel, create, create]})

    assert len(calls(aws, "SendCommand")) == len(calls(aws, "CancelCommand")) == 2
    first, repeat, other = (call["ClientRequestToken"] for call in calls(aws, "CreateSecret"))
    assert first == repeat != other


def test_a_named_error_chooses_the_next_step_and_another_fails(host, aws):
    answer_with(aws, {"__type": "InvalidDocument", "message": "no such document"})
    steps = [
        {**SEND, "allow": "InvalidDocument", "capture_error": "error"},
        {"file": "WORK/a", "content": "{{ vars.error }}", "when": "vars.error == 'InvalidDocument'"},
        {**SEND, "allow": "InvalidRole"},
    ]

    assert "no such document" in host.fail({"steps": steps})["message"]
    assert host.lines("a") == ["InvalidDocument"]


@pytest.mark.parametrize(
    ("last", "words"), [("Success", None), ("Failed", "can no longer come true"), ("Pending", "timed out")]
)
def test_a_waiter_polls_until_it_is_settled(host, aws, last, words):
    answer_with(aws, {"__type": "InvocationDoesNotExist"}, {"Status": last})
    given = {"CommandId": "a" * 36, "InstanceId": "{{ instance.id }}"}
    step = {"aws": "ssm.GetCommandInvocation", "with": given, "waiter": "command-executed"}

    result = host.run({"steps": [{**step, "timeout": 2 if last == "Pending" else 60}]})

    assert result.code == bool(words) and (words or "") in result.output, result.output


def test_what_the_model_calls_sensitive_is_masked(host, aws):
    aws.secrets.put("db", '{"password": "correct-horse"}')
    aws.parameters.put("stage", "production")
    stage = {"aws": "ssm.GetParameter", "with": {"Name": "stage"}, "capture": "stage"}
    call = {"aws": "secretsmanager.GetSecretValue", "with": {"SecretId": "db"}, "capture": "reply"}
    echo = {
        "run": """echo production is $(echo "$A" | cut -d'"' -f4); false""",
        "env": {"A": "{{ vars.reply.SecretString }}"},
    }

    result = host.run({"steps": [stage, call, echo]})

    assert "production is ***" in result.output and "correct-horse" not in result.output + host.read_log()


def test_a_boot_that_uses_none_of_it_loads_none_of_it(host, fleet):
    config = host.config({"steps": [{"run": "true"}, {"edit": "WORK/a.json", "merge": {"a": 1}}]})

    result = host.agent("run", config, program=[sys.executable, "-X", "importtime", "-m", "agent"])

    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.code == 0 and "agent.provision.json_edit" in loaded
    unused = ("ruamel", "agent.aws.operations", "agent.aws.any_call", "agent.aws.claims", "agent.config.cautions")
    assert [name for name in loaded if name.startswith(unused)] == []
