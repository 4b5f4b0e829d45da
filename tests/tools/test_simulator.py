"""The simulated AWS is as strict as the real one, and real clients understand it."""

import base64
import json
import os
import socket
import subprocess
import sys
import time
from functools import cache

import boto3
import botocore.session
import pytest
import requests
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from agent.tools.simulator import FAULTS, Fault, Hook, SimulatedAws

ID = "i-0123456789abcdef0"
SIGNAL = {"StackName": "web", "LogicalResourceId": "Group", "UniqueId": ID, "Status": "SUCCESS"}


@pytest.fixture
def aws(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("NETRC", os.devnull)
    (tmp_path / "s3/disk").mkdir(parents=True)
    with SimulatedAws(s3_folder=tmp_path / "s3") as aws:
        yield aws


@cache
def session():
    return boto3.Session(botocore_session=botocore.session.get_session())


def client(aws, service, config=None, **changes):
    keys = aws.instance.current_keys()
    options = {
        "region_name": aws.instance.region,
        "aws_access_key_id": keys.access_key,
        "aws_secret_access_key": keys.secret_key,
        "aws_session_token": keys.token,
        **changes,
    }
    config = Config(retries={"total_max_attempts": 1}, **(config or {}))
    return session().client(service, endpoint_url=aws.url, config=config, **options)


def refusal(call, **params):
    with pytest.raises(ClientError) as caught:
        call(**params)
    return "{Code}: {Message}".format(**caught.value.response["Error"])


def token(aws, ttl="60", path="latest", **headers):
    headers["X-aws-ec2-metadata-token-ttl-seconds"] = ttl
    return requests.put(f"{aws.url}/{path}/api/token", headers=headers)


def imds(aws, path, using=None, **options):
    headers = {"X-aws-ec2-metadata-token": using or token(aws).text}
    return requests.get(f"{aws.url}/latest/{path}", headers=headers, **options)


def as_instance(aws, action, tamper=bytes, **params):
    document = tamper(imds(aws, "dynamic/instance-identity/document").content)
    signature = imds(aws, "dynamic/instance-identity/signature").text.replace("\n", "")
    headers = {"Authorization": f"CFN_V1 {base64.b64encode(document).decode()}:{signature}"}
    query = {"Action": action, "Version": "2010-05-15", "ContentType": "JSON", **params}
    return requests.get(aws.url, params=query, headers=headers).json()


def hook(name="bootstrap-launch", result=None):
    params = {"AutoScalingGroupName": "web-group", "LifecycleHookName": name, "InstanceId": ID}
    return {**params, "LifecycleActionResult": result} if result else params


def allow(action, resource, effect="Allow", **more):
    return {"Effect": effect, "Action": action, "Resource": resource, **more}


def eventually(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_it_needs_only_the_standard_library():
    root = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    subprocess.run([sys.executable, "-S", "-c", "import agent.tools.simulator"], cwd=root, check=True)


def test_imds_enforces_the_token_rules(aws):
    assert requests.get(f"{aws.url}/latest/meta-data/instance-id").status_code == 401
    assert [token(aws, ttl).status_code for ttl in ("0", "21601", "x")] == [400] * 3
    assert token(aws, **{"X-Forwarded-For": "10.0.0.1"}).status_code == 403
    assert token(aws, path="2021-03-23").status_code == 403
    old = token(aws).text
    assert imds(aws, "meta-data/instance-id", old).text == ID
    aws.instance.expire_tokens()
    assert imds(aws, "meta-data/instance-id", old).status_code == 401


def test_imds_shows_only_what_the_instance_has(aws):
    paths = ["user-data", "meta-data/spot/instance-action", "meta-data/autoscaling/target-lifecycle-state"]
    assert {imds(aws, path).status_code for path in paths} == {404}
    aws.instance.user_data = b"\x1f\x8b"
    aws.instance.spot_notice()
    aws.add_group()
    assert {imds(aws, path).status_code for path in paths} == {200}
    paths = ["meta-data/iam/security-credentials/", "meta-data/tags/instance"]
    assert [imds(aws, path).text for path in paths] == ["web", "aws:autoscaling:groupName"]
    aws.instance.role, aws.instance.tags_in_imds = None, False
    assert {imds(aws, path).status_code for path in paths} == {404}


def test_it_serves_ipv6(aws):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("no IPv6 loopback")
    with SimulatedAws(host="::1") as other:
        assert client(other, "sts").get_caller_identity()["Arn"].endswith(f"assumed-role/web/{ID}")


def test_signatures_are_verified(aws):
    for change, code in [
        ({"aws_secret_access_key": "wrong"}, "SignatureDoesNotMatch"),
        ({"aws_session_token": "wrong"}, "InvalidClientTokenId"),
        ({"aws_access_key_id": "wrong"}, "InvalidClientTokenId"),
        ({"region_name": "eu-west-1"}, "SignatureDoesNotMatch"),
    ]:
        assert refusal(client(aws, "sts", **change).get_caller_identity).startswith(code)
    old = client(aws, "sts")
    aws.instance.rotate_credentials()
    old.get_caller_identity()
    aws.instance.expire_credentials()
    assert refusal(old.get_caller_identity).startswith("ExpiredToken")
    aws.clock_offset = 1000
    assert refusal(client(aws, "s3").get_object, Bucket="b", Key="k").startswith("RequestTimeTooSkewed")


def test_s3_ranges_and_preconditions(aws, tmp_path):
    content = os.urandom(300_000)
    (tmp_path / "s3/disk/big").write_bytes(content)
    aws.s3.put("disk", "empty", b"")
    get = client(aws, "s3").get_object
    part = get(Bucket="disk", Key="big", Range="bytes=10-999999")
    assert (part["ContentRange"], part["Body"].read()) == ("bytes 10-299999/300000", content[10:])
    assert refusal(get, Bucket="disk", Key="empty", Range="bytes=0-9").startswith("InvalidRange")
    assert get(Bucket="disk", Key="empty")["Body"].read() == b""
    aws.s3.put("disk", "big", b"new")
    assert refusal(get, Bucket="disk", Key="big", IfMatch=part["ETag"]).startswith("PreconditionFailed")


def test_s3_never_leaves_or_changes_its_folder(aws, tmp_path):
    (tmp_path / "outside").write_text("x")
    (tmp_path / "s3/disk/kept").write_text("x")
    get = client(aws, "s3").get_object
    assert refusal(get, Bucket="disk", Key="../../outside").startswith("NoSuchKey")
    aws.s3.delete("disk", "kept")
    assert aws.s3.keys("disk") == []
    assert (tmp_path / "s3/disk/kept").exists()


def test_s3_lists_awkward_keys_in_pages(aws):
    s3, keys = client(aws, "s3"), ["a b", "a%2F", "a+b", "d/<é>", "d/e"]
    for key in keys:
        s3.put_object(Bucket="disk", Key=key, Body=key.encode())
    aws.s3.page_size = 2
    pages = s3.get_paginator("list_objects_v2").paginate
    assert list(pages(Bucket="disk").search("Contents[].Key")) == keys
    assert pages(Bucket="disk", Delimiter="/").build_full_result()["CommonPrefixes"] == [{"Prefix": "d/"}]
    assert [s3.get_object(Bucket="disk", Key=key)["Body"].read().decode() for key in keys] == keys


def test_s3_checks_uploads_and_unwraps_chunks(aws):
    s3 = client(aws, "s3")
    assert refusal(s3.put_object, Bucket="disk", Key="k", Body=b"x", ChecksumCRC32="AAAAAA==")[:9] == "BadDigest"

    aws.s3.locked.add("disk")
    unchecked = client(aws, "s3", {"request_checksum_calculation": "when_required"})
    assert "Object Lock" in refusal(unchecked.put_object, Bucket="disk", Key="k", Body=b"x")

    def use_trailer(params, **_):  # as botocore does by itself over HTTPS
        params["context"]["checksum"]["request_algorithm"]["in"] = "trailer"

    s3.meta.events.register("before-call.s3.PutObject", use_trailer)
    s3.put_object(Bucket="disk", Key="k", Body=b"in chunks")
    assert aws.s3.get("disk", "k") == b"in chunks"


def test_s3_sends_a_client_to_the_buckets_region(aws):
    aws.s3.put("far", "k", b"x")
    aws.s3.regions["far"] = "eu-west-1"
    assert client(aws, "s3").head_object(Bucket="far", Key="k")["ContentLength"] == 1
    assert client(aws, "s3").get_object(Bucket="far", Key="k")["Body"].read() == b"x"
    assert [call.status for call in aws.calls] == [400, 200, 400, 200]


def test_s3_needs_a_signature_unless_the_bucket_is_public(aws):
    aws.s3.put("disk", "k", b"x")
    s3 = client(aws, "s3", {"signature_version": "s3v4"})
    assert requests.get(s3.generate_presigned_url("get_object", {"Bucket": "disk", "Key": "k"})).text == "x"
    assert requests.get(f"{aws.url}/disk/k").status_code == 403
    aws.s3.public.add("disk")
    assert requests.get(f"{aws.url}/disk/k").text == "x"
    assert requests.put(f"{aws.url}/disk/k", b"y").status_code == 403


def test_s3_can_be_slowed(aws):
    aws.s3.put("disk", "k", bytes(1_000_000))
    aws.s3.public.add("disk")
    aws.s3.latency, aws.s3.bytes_per_second = 0.05, 10_000_000
    began = time.monotonic()
    assert len(requests.get(f"{aws.url}/disk/k").content) == 1_000_000
    assert time.monotonic() - began >= 0.15


def test_a_stack_takes_one_signal_and_only_while_it_waits(aws):
    aws.add_stack()
    signal = client(aws, "cloudformation").signal_resource
    assert "does not exist" in refusal(signal, **{**SIGNAL, "StackName": "other"})
    assert "does not exist" in refusal(signal, **{**SIGNAL, "LogicalResourceId": "Other"})
    signal(**SIGNAL)
    assert "already exists" in refusal(signal, **{**SIGNAL, "Status": "FAILURE"})
    aws.stack.status = "UPDATE_COMPLETE"
    assert refusal(signal, **SIGNAL).endswith("is in UPDATE_COMPLETE state and cannot be signaled")
    assert aws.stack.signals == ["SUCCESS"]


def test_the_instance_identity_needs_no_iam_but_must_be_genuine(aws):
    aws.add_stack(metadata={"Template": {"a": "<b>"}})
    where = {"StackName": "web", "LogicalResourceId": "Template"}
    cloudformation = client(aws, "cloudformation")
    detail = cloudformation.describe_stack_resource(**where)["StackResourceDetail"]
    assert json.loads(detail["Metadata"]) == {"a": "<b>"}
    aws.policy = {"Statement": []}
    reply = as_instance(aws, "DescribeStackResource", **where)["DescribeStackResourceResponse"]
    assert reply["DescribeStackResourceResult"]["StackResourceDetail"]["Metadata"] == detail["Metadata"]
    rewritten = as_instance(aws, "SignalResource", lambda raw: raw.replace(b" :", b":"), **SIGNAL)
    assert rewritten["Error"]["Code"] == "AccessDenied"
    aws.stack.identity_auth = False
    assert "is not allowed to call" in as_instance(aws, "SignalResource", **SIGNAL)["Error"]["Message"]
    aws.stack.identity_auth = True
    as_instance(aws, "SignalResource", **SIGNAL)
    assert (aws.stack.signals, aws.calls[-1].auth) == (["SUCCESS"], "identity")


def test_a_wait_handle_takes_only_its_exact_url_without_a_content_type(aws):
    url, body = aws.wait_handle(), {"Status": "SUCCESS", "Reason": "ok", "UniqueId": ID, "Data": ""}
    assert requests.put(url, json=body).status_code == 403
    assert requests.put(url.replace("%3A", ":"), json.dumps(body)).status_code == 403
    assert "Request has expired" in requests.put(aws.wait_handle(expired=True), json.dumps(body)).text
    assert [requests.put(url, json.dumps(body)).status_code for _ in range(2)] == [200, 200]
    assert aws.wait_handle_signals == [body]
    assert url[-64:] not in repr(aws.calls) + repr(aws.events)


def test_a_hook_is_answered_once_and_only_while_it_is_open(aws):
    aws.add_group(hooks=[Hook("one"), Hook("two"), Hook("drain", "terminate")], state="Pending")
    scaling = client(aws, "autoscaling")
    complete = scaling.complete_lifecycle_action
    assert "No active Lifecycle Action" in refusal(complete, **hook("one", "CONTINUE"))
    aws.group.open_hooks()
    complete(**hook("one", "CONTINUE"))
    for name in ("one", "drain"):
        assert "No active Lifecycle Action" in refusal(complete, **hook(name, "CONTINUE"))
    [described] = scaling.describe_auto_scaling_instances(InstanceIds=[ID])["AutoScalingInstances"]
    assert described["LifecycleState"] == "Pending:Wait"
    complete(**hook("two", "ABANDON"))
    assert (aws.group.state, aws.group.target) == ("Terminating:Wait", "Terminated")
    complete(**hook("drain", "CONTINUE"))
    assert aws.group.state == "Terminating:Proceed"


def test_a_hook_times_out_from_its_last_heartbeat(aws):
    scaling = client(aws, "autoscaling")
    aws.add_group(hooks=[Hook("bootstrap-launch", heartbeat_timeout=1)])
    time.sleep(0.1)
    scaling.record_lifecycle_action_heartbeat(**hook())
    beat = aws.calls[-1].time
    eventually(lambda: aws.group.state == "Terminating:Proceed")
    assert aws.events[-1].time - beat >= 0.99
    assert (aws.group.heartbeats, aws.group.results) == (["bootstrap-launch"], [])
    assert scaling.describe_lifecycle_hooks(AutoScalingGroupName="web-group")["LifecycleHooks"]


def test_a_warm_pool_fires_the_launch_hook_twice_and_takes_the_instance_back(aws):
    group = aws.add_group(hooks=[Hook("up"), Hook("down", "terminate")], warm_pool="Running")
    scaling = client(aws, "autoscaling")
    for move, name, waiting, target in [
        (lambda: None, "up", "Warmed:Pending:Wait", "Warmed:Running"),
        (group.leave_warm_pool, "up", "Pending:Wait", "InService"),
        (lambda: group.scale_in(to_warm_pool=True), "down", "Warmed:Pending:Wait", "Warmed:Running"),
    ]:
        move()
        assert (group.state, group.target) == (waiting, target)
        scaling.complete_lifecycle_action(**hook(name, "CONTINUE"))
        assert group.state == target
    pool = scaling.describe_warm_pool(AutoScalingGroupName="web-group")["WarmPoolConfiguration"]
    assert pool["InstanceReusePolicy"] == {"ReuseOnScaleIn": True}


def test_health_respects_the_grace_period_by_default(aws):
    aws.add_group(state="InService")
    mark = client(aws, "autoscaling").set_instance_health
    assert "grace period" in refusal(mark, InstanceId=ID, HealthStatus="Unhealthy")
    mark(InstanceId=ID, HealthStatus="Unhealthy", ShouldRespectGracePeriod=False)
    assert aws.group.health == ["Unhealthy"]


def test_parameters_and_secrets(aws):
    aws.parameters.put("/db", "old")
    aws.parameters.put("/db", "new", secure=True)
    ssm = client(aws, "ssm")
    assert ssm.get_parameter(Name="/db")["Parameter"]["Value"] != "new"
    assert ssm.get_parameter(Name="/db:1")["Parameter"]["Value"] == "old"
    assert ssm.get_parameter(Name="/db", WithDecryption=True)["Parameter"]["Value"] == "new"
    aws.secrets.put("key", b"\xff")
    secrets = client(aws, "secretsmanager")
    described = secrets.describe_secret(SecretId="key")
    value = secrets.get_secret_value(SecretId=described["ARN"])
    assert (value["SecretBinary"], [value["VersionId"]]) == (b"\xff", list(described["VersionIdsToStages"]))
    assert refusal(secrets.get_secret_value, SecretId="none").startswith("ResourceNotFoundException")


def test_the_policy_decides_every_call_of_the_role(aws):
    aws.instance.region = "cn-north-1"
    aws.add_group()
    aws.add_stack()
    aws.secrets.put("db", "x")
    tagged = {"StringEquals": {"autoscaling:ResourceTag/aws:cloudformation:stack-name": "web"}}
    statements = [
        allow("s3:Get*", "arn:aws-cn:s3:::disk/*"),
        allow("s3:*", "arn:aws-cn:s3:::disk/private", "Deny"),
        allow("s3:ListBucket", "arn:aws-cn:s3:::disk", Condition={"StringLike": {"s3:prefix": "app/*"}}),
        allow("secretsmanager:GetSecretValue", "arn:aws-cn:secretsmanager:*:*:secret:db-??????"),
        allow("autoscaling:*", "arn:aws-cn:autoscaling:*:autoScalingGroupName/web-*", Condition=tagged),
    ]
    aws.policy = {"Statement": statements}
    s3, scaling = client(aws, "s3"), client(aws, "autoscaling")
    client(aws, "secretsmanager").get_secret_value(SecretId="db")
    s3.list_objects_v2(Bucket="disk", Prefix="app/")
    scaling.record_lifecycle_action_heartbeat(**hook())
    aws.group.tags.clear()
    for call, params in [
        (scaling.record_lifecycle_action_heartbeat, hook()),
        (scaling.describe_auto_scaling_instances, {}),
        (s3.list_objects_v2, {"Bucket": "disk"}),
        (s3.get_object, {"Bucket": "disk", "Key": "missing"}),
    ]:
        assert refusal(call, **params).startswith("AccessDenied")
        assert aws.calls[-1].denied
    statements.append(allow("s3:ListBucket", "*"))
    assert refusal(s3.get_object, Bucket="disk", Key="missing").startswith("NoSuchKey")
    assert refusal(s3.get_object, Bucket="disk", Key="private").startswith("AccessDenied")
    laptop = {name.lower(): value for name, value in aws.user_credentials.items() if "KEY" in name}
    client(aws, "autoscaling", aws_session_token=None, **laptop).describe_auto_scaling_instances()


@pytest.mark.parametrize(
    ("service", "action", "params", "codes"),
    [
        ("s3", "list_objects_v2", {"Bucket": "disk"}, "SlowDown AccessDenied InternalError"),
        ("ec2", "describe_tags", {}, "RequestLimitExceeded UnauthorizedOperation InternalError"),
        ("ssm", "get_parameter", {"Name": "a"}, "ThrottlingException AccessDeniedException InternalFailure"),
        ("cloudformation", "signal_resource", SIGNAL, "Throttling AccessDenied InternalFailure"),
    ],
)
def test_faults_have_each_services_shape(aws, service, action, params, codes):
    call = getattr(client(aws, service), action)
    for kind, code in zip(("throttle", "deny", "error"), codes.split()):
        aws.inject(Fault(kind, service, times=1))
        assert refusal(call, **params).startswith(f"{code}:")


def test_a_fault_skips_then_hits_then_ends(aws):
    aws.inject(Fault("unauthorized", "imds", times=1, after=1))
    assert [imds(aws, "meta-data/mac").status_code for _ in range(3)] == [200, 401, 200]


def test_a_reset_comes_before_the_act_and_a_lost_reply_after_it(aws):
    aws.add_stack()
    signal = client(aws, "cloudformation").signal_resource
    for kind, heard in [("reset", []), ("lose_reply", ["SUCCESS"])]:
        aws.inject(Fault(kind, "cloudformation", times=1))
        with pytest.raises(BotoCoreError):
            signal(**SIGNAL)
        assert aws.stack.signals == heard


def test_a_body_can_be_cut_short_and_a_call_can_hang(aws):
    aws.s3.put("disk", "k", b"0123456789")
    aws.inject(Fault("short_body", "s3"))
    with pytest.raises(BotoCoreError):
        client(aws, "s3").get_object(Bucket="disk", Key="k")["Body"].read()
    aws.inject(Fault("hang", "imds", "user-data"))
    with pytest.raises(requests.Timeout):
        imds(aws, "user-data", timeout=0.1)


def test_on_call_sees_both_sides_of_the_act(aws):
    aws.add_stack()
    seen = []
    aws.on_call = lambda call, moment: seen.append((moment, list(aws.stack.signals)))
    client(aws, "cloudformation").signal_resource(**SIGNAL)
    assert seen == [("before", []), ("after", ["SUCCESS"])]


def test_late_tags_are_missing_everywhere(aws):
    aws.add_group()
    FAULTS["tags-late"].apply(aws)
    assert imds(aws, "meta-data/tags/instance").status_code == 404
    ec2, own = client(aws, "ec2"), [{"Name": "resource-id", "Values": [ID]}]
    aws.clear_faults()
    assert [tag["Value"] for tag in ec2.describe_tags(Filters=own)["Tags"]] == ["web-group"]
    FAULTS["tags-late"].apply(aws)
    assert ec2.describe_tags(Filters=own)["Tags"] == []
    assert client(aws, "autoscaling").describe_auto_scaling_instances()["AutoScalingInstances"] == []


def test_imds_dies_only_after_the_identity_was_read(aws):
    FAULTS["imds-dies"].apply(aws)
    for part in ("document", "signature"):
        assert imds(aws, f"dynamic/instance-identity/{part}").ok
    with pytest.raises(requests.ConnectionError):
        token(aws)


def test_every_named_fault_applies(aws):
    aws.add_stack()
    aws.add_group()
    for scenario in FAULTS.values():
        scenario.apply(aws)
    assert (aws.stack.status, aws.group.state) == ("CREATE_COMPLETE", "Pending")


def test_a_failure_inside_the_simulator_is_not_lost(aws):
    with pytest.raises(ZeroDivisionError), SimulatedAws() as other:
        other.on_call = lambda call, moment: 1 / 0
        assert token(other).status_code == 500


def test_a_call_whose_client_dies_before_the_act_has_no_effect(aws):
    url, body = aws.wait_handle(), '{"Status": "SUCCESS", "Reason": "", "UniqueId": "i", "Data": ""}'
    request = f"PUT {url.removeprefix(aws.url)} HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    with socket.create_connection((aws.host, aws.port)) as connection:
        aws.on_call = lambda call, moment: connection.shutdown(socket.SHUT_WR)
        connection.sendall(request.encode())
        with pytest.raises(ConnectionResetError):
            connection.recv(1)
    assert (len(aws.calls), aws.wait_handle_signals) == (1, [])
