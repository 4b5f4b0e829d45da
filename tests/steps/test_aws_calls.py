"""`aws` steps against the simulator and its faults. tests/peers has those that need the rest of EC2."""

import json

import pytest
from harness.one_run import outcomes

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


def document(name):
    return {"DocumentName": name}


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


def test_a_call_is_repeated_only_if_declared_safe_or_refused_or_under_the_same_token(host, aws):
    answer_with(aws, {})
    aws.s3.create("locks")
    aws.inject(Fault("lose_reply", "ssm", "SendCommand", times=1, when=lambda call: call.params == document("lost")))
    aws.inject(Fault("error", "ssm", "SendCommand", times=1, when=lambda call: call.params == document("error")))
    aws.inject(Fault("lose_reply", "ssm", "SendCommand", times=1, when=lambda call: call.params == document("safe")))
    aws.inject(Fault("throttle", "ssm", "CancelCommand", times=1))
    aws.inject(Fault("lose_reply", "secretsmanager", times=1))
    aws.inject(Fault("lose_reply", "s3", "PutObject", times=1))
    create = {"aws": "secretsmanager.CreateSecret", "with": {"Name": "a"}}
    lock = {"Bucket": "locks", "Key": "leader", "IfNoneMatch": "*"}
    steps = [
        {"name": "lost", **SEND, "with": document("lost"), "ignore_errors": True},
        {"name": "error", **SEND, "with": document("error"), "ignore_errors": True},
        {**SEND, "with": document("safe"), "idempotent": True},
        {"aws": "ssm.CancelCommand", "with": {"CommandId": "a" * 36}},
        create,
        create,
        {"name": "not a lost race", "aws": "s3.PutObject", "with": lock, "allow": "PreconditionFailed"},
    ]

    host.fail({"steps": steps})

    failed = {step["name"]: step["reason"]["code"] for step in host.published()["steps"] if step["reason"]}
    assert failed == dict.fromkeys(("lost", "error", "not a lost race"), "reply_lost")
    assert [call["DocumentName"] for call in calls(aws, "SendCommand")] == ["lost", "error", "safe", "safe"]
    assert (len(calls(aws, "CancelCommand")), len(calls(aws, "PutObject"))) == (2, 1)
    first, repeat, other = (call["ClientRequestToken"] for call in calls(aws, "CreateSecret"))
    assert first == repeat != other


def test_an_error_or_a_reply_that_reports_one_fails_the_step_unless_it_is_allowed_by_name(host, aws, request):
    answer_with(aws, {"__type": "InvalidDocument", "message": "no such document"})
    crashed = Server(
        "127.0.0.1", 0, lambda _: Reply(200, b'{"errorMessage": "no"}', {"X-Amz-Function-Error": "Unhandled"})
    )
    request.addfinalizer(crashed.close)
    host.env["AWS_ENDPOINT_URL_LAMBDA"] = f"http://127.0.0.1:{crashed.port}"
    invoke = {"aws": "lambda.Invoke", "with": {"FunctionName": "f"}}
    steps = [
        {**SEND, "allow": "InvalidDocument", "capture_error": "error"},
        {"file": "WORK/error", "content": "{{ vars.error }}", "when": "vars.error == 'InvalidDocument'"},
        {**invoke, "allow": "FunctionError", "capture": "reply"},
        {"file": "WORK/reply", "content": "{{ (vars.reply.Payload | from_json).errorMessage }}!"},
        {**SEND, "allow": "InvalidRole", "ignore_errors": True},
        invoke,
    ]

    assert "its reply has FunctionError" in host.fail({"steps": steps})["message"]
    assert "no such document" in host.published()["steps"][-2]["reason"]["message"]
    assert (host.lines("error"), host.lines("reply")) == (["InvalidDocument"], ["no!"])


def test_a_waiter_polls_until_it_is_settled(host, aws):
    early = {"__type": "InvocationDoesNotExist"}
    answer_with(aws, early, {"Status": "Success"}, early, {"Status": "Failed"}, early, {"Status": "Pending"})
    given = {"CommandId": "a" * 36, "InstanceId": "{{ instance.id }}"}
    step = {"aws": "ssm.GetCommandInvocation", "with": given, "waiter": "command-executed"}

    success, failed, pending = outcomes(host, [{**step, "timeout": seconds} for seconds in (60, 60, 2)])

    assert success is False  # it passed, and changed nothing
    assert "can no longer come true" in failed
    assert "timed out" in pending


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
