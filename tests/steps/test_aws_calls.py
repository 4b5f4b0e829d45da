"""`aws` steps against the simulator and its faults. tests/peers has those that need the rest of EC2."""

import json
import shutil
import sys
import time

import pytest
from harness.one_run import in_namespaces, needs_root, outcomes

from agent.aws import operations
from agent.tools.simulator import Fault
from agent.tools.simulator.server import Reply, Server

UNCREDITED = "UnsuccessfulInstanceCreditSpecifications"
SEND = {"aws": "ssm.SendCommand", "with": {"DocumentName": "a"}}


def answer_with(aws, *replies):
    """Give these replies in turn to the calls that are not simulated. The last is repeated."""
    remaining = list(replies)

    def fallback(*_):
        reply = remaining[0]
        if len(remaining) > 1:
            remaining.pop(0)
        status = 400 if "__type" in reply else 200
        return Reply(status, json.dumps(reply).encode())

    aws.fallback = fallback


def document(name):
    return {"DocumentName": name}


def calls(aws, action):
    return [call.params for call in aws.calls if call.action == action]


@pytest.mark.parametrize("name", ["ec2.DescribeTags", "ec2.describe_tags", "ec2 describe-tags", "ec2:DescribeTags"])
def test_each_spelling_names_the_same_call(name):
    assert str(operations.find(name)) == "ec2.DescribeTags"


@pytest.mark.parametrize("name", ["ec2.DescribeTags", "ec2.CreateTags", "ec2.RunInstances", "s3api.put-object"])
def test_a_call_that_may_be_repeated(name):
    assert operations.find(name).is_safe_to_repeat(())


@pytest.mark.parametrize("name", ["ec2.AllocateAddress", "sqs.SendMessage", "lambda.Invoke", "dynamodb.UpdateItem"])
def test_a_call_that_may_not_be_repeated(name):
    assert not operations.find(name).is_safe_to_repeat(())


def test_pages_are_followed_and_a_capture_keeps_its_type(host, fleet):
    answer_with(fleet, {"Parameters": [{"Version": 1}], "NextToken": "more"}, {"Parameters": [{"Version": 2}]})
    fleet.inject(Fault("throttle", "ssm", times=1))
    call = {"aws": "ssm describe-parameters", "query": "Parameters[].Version", "capture": "found"}

    host.succeed({"steps": [call, {"file": "WORK/a", "content": "{{ vars.found | sum }} {{ instance.group }}"}]})

    assert host.lines("a") == ["3 web-group"]
    assert calls(fleet, "DescribeParameters") == [{}, {}, {"NextToken": "more"}]


WRITE_GROUP = {"steps": [{"file": "WORK/a", "content": "{{ instance.group }}"}]}


def test_instance_group_is_an_error_outside_a_group(host):
    assert "instance.group" in host.fail(WRITE_GROUP)["message"]


def test_the_group_is_found_without_tags(host, aws):
    aws.add_group(hooks=[])
    aws.instance.tags_in_imds = False

    host.succeed(WRITE_GROUP)

    assert host.lines("a") == ["web-group"]


@pytest.fixture(scope="module")
def after_faults(new_host, shared_aws):
    """The steps of a run in which the first attempt at each call has met a fault."""
    aws = shared_aws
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
        {"name": "safe", **SEND, "with": document("safe"), "idempotent": True},
        {"name": "throttled", "aws": "ssm.CancelCommand", "with": {"CommandId": "a" * 36}},
        {"name": "create", **create},
        {"name": "create again", **create},
        {"name": "lock", "aws": "s3.PutObject", "with": lock, "allow": "PreconditionFailed"},
    ]
    host = new_host(aws)
    host.fail({"steps": steps})
    return {step["name"]: step for step in host.published()["steps"]}


@pytest.mark.parametrize("name", ["lost", "error"])
def test_a_call_that_may_have_taken_effect_is_not_repeated(after_faults, shared_aws, name):
    assert after_faults[name]["reason"]["code"] == "reply_lost"
    assert calls(shared_aws, "SendCommand").count(document(name)) == 1


def test_a_call_that_is_declared_safe_is_repeated(after_faults, shared_aws):
    assert after_faults["safe"]["state"] == "succeeded"
    assert calls(shared_aws, "SendCommand").count(document("safe")) == 2


def test_a_throttled_call_is_repeated(after_faults, shared_aws):
    assert after_faults["throttled"]["state"] == "succeeded"
    assert len(calls(shared_aws, "CancelCommand")) == 2


def test_a_repeat_has_the_same_token_and_another_step_has_its_own(after_faults, shared_aws):
    assert after_faults["create"]["state"] == "succeeded"
    assert after_faults["create again"]["state"] == "succeeded"
    first, repeat, other = (call["ClientRequestToken"] for call in calls(shared_aws, "CreateSecret"))
    assert repeat == first
    assert other != first


def test_a_lost_reply_to_a_conditional_write_is_not_taken_for_a_lost_race(after_faults, shared_aws):
    assert after_faults["lock"]["reason"]["code"] == "reply_lost"
    assert len(calls(shared_aws, "PutObject")) == 1


def test_an_error_fails_the_step_unless_it_is_allowed_by_name(host, aws):
    answer_with(aws, {"__type": "InvalidDocument", "message": "no such document"})
    steps = [
        {**SEND, "allow": "InvalidDocument", "capture_error": "error"},
        {"file": "WORK/error", "content": "{{ vars.error }}", "when": "vars.error == 'InvalidDocument'"},
        {**SEND, "allow": "InvalidRole"},
    ]

    reason = host.fail({"steps": steps})

    assert host.lines("error") == ["InvalidDocument"]
    assert "no such document" in reason["message"]


def test_a_reply_that_reports_a_failure_fails_the_step_unless_it_is_allowed_by_name(host, serve):
    serve("LAMBDA", Reply(200, b'{"errorMessage": "no"}', {"X-Amz-Function-Error": "Unhandled"}))
    invoke = {"aws": "lambda.Invoke", "with": {"FunctionName": "f"}}
    steps = [
        {**invoke, "allow": "FunctionError", "capture": "reply"},
        {"file": "WORK/reply", "content": "{{ (vars.reply.Payload | from_json).errorMessage }}!"},
        invoke,
    ]

    reason = host.fail({"steps": steps})

    assert host.lines("reply") == ["no!"]
    assert "its reply has FunctionError" in reason["message"]


def test_a_waiter_polls_until_it_is_settled(host, aws):
    early = {"__type": "InvocationDoesNotExist"}
    answer_with(aws, early, {"Status": "Success"}, early, {"Status": "Failed"}, early, {"Status": "Pending"})
    given = {"CommandId": "a" * 36, "InstanceId": "{{ instance.id }}"}
    step = {"aws": "ssm.GetCommandInvocation", "with": given, "waiter": "command-executed"}

    success, failed, pending = outcomes(host, [{**step, "timeout": seconds} for seconds in (60, 60, 2)])

    assert success is False  # It passed, and changed nothing.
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

    assert "production is ***" in result.output
    assert "correct-horse" not in result.output + host.read_log()


def refuse_at_first(aws, times, refusal, reply):
    """Refuse the first calls that are not simulated, and answer the rest. Return the list of their requests."""
    requests = []

    def fallback(_, request):
        requests.append(request)
        return Reply(400, refusal) if len(requests) <= times else Reply(200, reply)

    aws.fallback = fallback
    return requests


def ec2_refusal(code):
    return f"<Response><Errors><Error><Code>{code}</Code><Message>no</Message></Error></Errors></Response>".encode()


TAG_ITSELF = {"aws": "ec2.CreateTags", "with": {"Resources": ["{{ instance.id }}"], "Tags": [{"Key": "a"}]}}


@pytest.fixture
def serve(host, request):
    """Gives a service a server of its own, with these replies in turn. Returns the list of its requests."""

    def start(service, *replies, delay=0):
        requests = []

        def answer(asked):
            requests.append(asked)
            time.sleep(delay)
            return replies[min(len(requests), len(replies)) - 1]

        server = Server("127.0.0.1", 0, answer)
        request.addfinalizer(server.close)
        host.env[f"AWS_ENDPOINT_URL_{service}"] = f"http://127.0.0.1:{server.port}"
        return requests

    return start


def test_route_53s_own_throttle_is_retried(host, aws, serve):
    refusal = b"<ErrorResponse><Error><Code>PriorRequestNotComplete</Code></Error></ErrorResponse>"
    requests = serve("ROUTE_53", Reply(400, refusal), Reply(200, b"<ChangeResourceRecordSetsResponse/>"))
    change = {"Action": "UPSERT", "ResourceRecordSet": {"Name": "a.example", "Type": "A"}}
    parameters = {"HostedZoneId": "Z1", "ChangeBatch": {"Changes": [change]}}
    host.succeed({"steps": [{"aws": "route53.ChangeResourceRecordSets", "with": parameters}]})
    assert len(requests) == 2


def test_ec2_is_given_time_to_know_of_what_is_new(host, aws):
    requests = refuse_at_first(aws, 2, ec2_refusal("InvalidInstanceID.NotFound"), b"<CreateTagsResponse/>")
    host.succeed({"steps": [TAG_ITSELF]})
    assert len(requests) == 3


@pytest.mark.parametrize("code", ["InvalidInstanceID.NotFound", "LimitExceededException"])
def test_an_allowed_error_is_not_asked_again(host, aws, code):
    requests = refuse_at_first(aws, 1, ec2_refusal(code), b"<CreateTagsResponse/>")
    host.succeed({"steps": [{**TAG_ITSELF, "allow": code}]})
    assert len(requests) == 1


def test_a_call_that_does_work_has_all_of_the_steps_time(host, aws, serve):
    """The bounds on every other reply are cut, so that a second is long."""
    requests = serve("LAMBDA", Reply(200, b"{}"), delay=1)
    shorten = "from agent.aws import any_call, http; http.READ_SECONDS = any_call.REPLY_SECONDS = 0.5"
    program = [sys.executable, "-c", f"{shorten}; from agent.cli.main import main; main()"]
    invoke = {"aws": "lambda.Invoke", "with": {"FunctionName": "migrate"}, "timeout": "1m"}
    host.succeed({"steps": [invoke, {**invoke, "name": "again", "idempotent": True}]}, program=program)
    assert len(requests) == 2


def test_a_call_goes_to_the_instances_region_unless_it_names_another(host, aws, serve):
    requests = serve("SSM", Reply(200, b"{}"))
    steps = [SEND, {**SEND, "name": "elsewhere", "region": "eu-west-3"}]
    host.succeed({"env": {"AWS_DEFAULT_REGION": "ap-south-1"}, "steps": steps})
    signed_for = [request.headers["authorization"].split("/")[2] for request in requests]
    assert signed_for == [aws.instance.region, "eu-west-3"]


@pytest.mark.parametrize(
    ("call", "reply", "failures"),
    [
        ("resourcegroupstaggingapi.TagResources", {"FailedResourcesMap": {"arn": {}}}, ["FailedResourcesMap"]),
        ("resourcegroupstaggingapi.TagResources", {"FailedResourcesMap": {}}, []),
        ("ec2.ModifyInstanceCreditSpecification", {UNCREDITED: [{}]}, [UNCREDITED]),
        ("ssm.LabelParameterVersion", {"InvalidLabels": ["1"], "ParameterVersion": 1}, ["InvalidLabels"]),
        ("ssm.UpdateMaintenanceWindowTask", {"MaxErrors": "1"}, []),
        ("stepfunctions.StartSyncExecution", {"status": "FAILED", "error": "States.Timeout"}, ["error"]),
        ("logs.PutLogEvents", {"rejectedLogEventsInfo": {"tooOldLogEventEndIndex": 1}}, ["rejectedLogEventsInfo"]),
        ("lambda.CreateEventSourceMapping", {"BisectBatchOnFunctionError": True}, []),
        ("ecs.RunTask", {"failures": [{}]}, ["failures"]),
        ("ecs.DescribeTasks", {"failures": [{}]}, []),
    ],
)
def test_which_replies_report_a_failure(call, reply, failures):
    assert operations.find(call).failures_in(reply) == failures


def test_a_failure_that_is_reported_twice_is_allowed_once(host, aws, serve):
    serve("EVENTBRIDGE", Reply(200, b'{"FailedEntryCount": 1, "FailedEntries": [{"TargetId": "a"}]}'))
    call = {"aws": "events.RemoveTargets", "with": {"Rule": "r", "Ids": ["a"]}}
    plain, allowed = outcomes(host, [call, {**call, "allow": "FailedEntryCount"}])
    assert "its reply has FailedEntr" in plain
    assert allowed is True


def test_a_broken_aws_config_file_stops_no_call(host, aws):
    answer_with(aws, {})
    broken = host.config(b"not a config", "aws-config")
    host.succeed({"steps": [SEND]}, env={"AWS_CONFIG_FILE": str(broken)})
    assert len(calls(aws, "SendCommand")) == 1


def test_a_capture_takes_at_most_one_mebibyte(host, aws):
    answer_with(aws, {"Parameters": [{"Name": "a", "Description": "x" * 2_000_000}]})
    call = {"aws": "ssm.DescribeParameters", "capture": "found"}
    whole, picked = outcomes(host, [call, {**call, "query": "Parameters[].Name"}])
    assert "more than the 1 MiB that capture takes" in whole
    assert picked is False


# Takes the network away as the first request arrives, as a new public address does. It is back for a new connection.
CUTS_THE_FIRST_CONNECTION = """
import http.server, subprocess, sys, threading

class Handler(http.server.BaseHTTPRequestHandler):
    held = []

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        if not self.held:
            self.held.append(self.connection)
            port = str(self.client_address[1])
            for end in ("sport", "dport"):
                subprocess.run(["ip", "rule", "add", "pref", "1", end, port, "blackhole"], check=True)
            threading.Event().wait()
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"<AssociateAddressResponse/>")

server = http.server.ThreadingHTTPServer(("127.0.0.1", 8000), Handler)
threading.Thread(target=server.serve_forever, daemon=True).start()
shorten = "from agent.aws import sockets; sockets.KEEPALIVE_SECONDS = 1; sockets.DEAD_SECONDS = 3"
agent = [sys.executable, "-c", f"{shorten}; from agent.cli.main import main; main()"]
sys.exit(subprocess.run([*agent, *sys.argv[1:]]).returncode)
"""


@needs_root
@pytest.mark.skipif(not shutil.which("ip", path="/usr/sbin:/sbin"), reason="it needs iproute2")
def test_a_call_whose_connection_dies_in_silence_is_made_again(offline):
    routes = "PATH=$PATH:/usr/sbin:/sbin; ip link set lo up; ip rule add pref 2 table local; ip rule del pref 0"
    program = [*in_namespaces(routes, sys.executable), "-c", CUTS_THE_FIRST_CONNECTION]
    env = {
        "AWS_ENDPOINT_URL": "http://127.0.0.1:8000",
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
    }
    step = {"aws": "ec2.AssociateAddress", "with": {"AllocationId": "a"}, "idempotent": True, "timeout": "2m"}

    offline.succeed({"steps": [step]}, program=program, env=env)
