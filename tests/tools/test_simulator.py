"""The simulated AWS is as strict as the real one, and real clients understand it."""

import base64
import json
import os
import socket
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

import boto3
import botocore.session
import pytest
import requests
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from harness import until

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


def error_of(call, **params):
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


def hook_params(name="bootstrap-launch", result=None):
    params = {"AutoScalingGroupName": "web-group", "LifecycleHookName": name, "InstanceId": ID}
    if result:
        params["LifecycleActionResult"] = result
    return params


def statement(action, resource, effect="Allow", **more):
    return {"Effect": effect, "Action": action, "Resource": resource, **more}


def test_it_needs_only_the_standard_library():
    repository = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-S", "-c", "import agent.tools.simulator"], cwd=repository, check=True)


def test_imds_needs_a_token(aws):
    assert requests.get(f"{aws.url}/latest/meta-data/instance-id").status_code == 401


@pytest.mark.parametrize("ttl", ["0", "21601", "x"])
def test_imds_gives_no_token_for_a_bad_lifetime(aws, ttl):
    assert token(aws, ttl).status_code == 400


def test_imds_gives_no_token_through_a_proxy(aws):
    assert token(aws, **{"X-Forwarded-For": "10.0.0.1"}).status_code == 403


def test_imds_gives_no_token_at_a_dated_path(aws):
    assert token(aws, path="2021-03-23").status_code == 403


def test_an_imds_token_works_until_it_expires(aws):
    issued = token(aws).text
    assert imds(aws, "meta-data/instance-id", issued).text == ID

    aws.instance.expire_tokens()
    assert imds(aws, "meta-data/instance-id", issued).status_code == 401


def test_imds_shows_userdata_a_notice_and_a_group_only_once_they_exist(aws):
    paths = ["user-data", "meta-data/spot/instance-action", "meta-data/autoscaling/target-lifecycle-state"]
    assert {imds(aws, path).status_code for path in paths} == {404}

    aws.instance.user_data = b"\x1f\x8b"
    aws.instance.spot_notice()
    aws.add_group()
    assert {imds(aws, path).status_code for path in paths} == {200}


def test_imds_shows_the_role_only_if_there_is_one(aws):
    path = "meta-data/iam/security-credentials/"
    assert imds(aws, path).text == "web"

    aws.instance.role = None
    assert imds(aws, path).status_code == 404


def test_imds_shows_tags_only_if_that_is_turned_on(aws):
    aws.add_group()
    path = "meta-data/tags/instance"
    assert imds(aws, path).text == "aws:autoscaling:groupName"

    aws.instance.tags_in_imds = False
    assert imds(aws, path).status_code == 404


def test_it_serves_ipv6(aws):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("no IPv6 loopback")
    with SimulatedAws(host="::1") as other:
        assert client(other, "sts").get_caller_identity()["Arn"].endswith(f"assumed-role/web/{ID}")


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"aws_secret_access_key": "wrong"}, "SignatureDoesNotMatch"),
        ({"aws_session_token": "wrong"}, "InvalidClientTokenId"),
        ({"aws_access_key_id": "wrong"}, "InvalidClientTokenId"),
        ({"region_name": "eu-west-1"}, "SignatureDoesNotMatch"),
    ],
)
def test_signatures_are_verified(aws, change, code):
    sts = client(aws, "sts", **change)
    assert error_of(sts.get_caller_identity).startswith(code)


def test_old_keys_work_until_they_expire(aws):
    sts = client(aws, "sts")
    aws.instance.rotate_credentials()
    sts.get_caller_identity()

    aws.instance.expire_credentials()
    assert error_of(sts.get_caller_identity).startswith("ExpiredToken")


def test_a_signature_from_a_wrong_clock_is_refused(aws):
    aws.clock_offset = 1000
    assert error_of(client(aws, "s3").get_object, Bucket="b", Key="k").startswith("RequestTimeTooSkewed")


def test_s3_cuts_a_range_at_the_end_of_the_object(aws, tmp_path):
    content = os.urandom(300_000)
    (tmp_path / "s3/disk/big").write_bytes(content)

    part = client(aws, "s3").get_object(Bucket="disk", Key="big", Range="bytes=10-999999")

    assert part["ContentRange"] == "bytes 10-299999/300000"
    assert part["Body"].read() == content[10:]


def test_s3_serves_an_empty_object_only_whole(aws):
    aws.s3.put("disk", "empty", b"")
    get = client(aws, "s3").get_object
    assert error_of(get, Bucket="disk", Key="empty", Range="bytes=0-9").startswith("InvalidRange")
    assert get(Bucket="disk", Key="empty")["Body"].read() == b""


def test_s3_refuses_the_etag_of_an_object_that_was_replaced(aws, tmp_path):
    (tmp_path / "s3/disk/k").write_bytes(b"old")
    s3 = client(aws, "s3")
    etag = s3.head_object(Bucket="disk", Key="k")["ETag"]

    aws.s3.put("disk", "k", b"new")

    assert error_of(s3.get_object, Bucket="disk", Key="k", IfMatch=etag).startswith("PreconditionFailed")


def test_s3_never_reads_outside_its_folder(aws, tmp_path):
    (tmp_path / "outside").write_text("x")
    assert error_of(client(aws, "s3").get_object, Bucket="disk", Key="../../outside").startswith("NoSuchKey")


def test_s3_never_changes_its_folder(aws, tmp_path):
    (tmp_path / "s3/disk/kept").write_text("x")

    aws.s3.delete("disk", "kept")

    assert aws.s3.keys("disk") == []
    assert (tmp_path / "s3/disk/kept").exists()


def test_s3_lists_awkward_keys_in_pages(aws):
    s3 = client(aws, "s3")
    keys = ["a b", "a%2F", "a+b", "d/<é>", "d/e"]
    for key in keys:
        s3.put_object(Bucket="disk", Key=key, Body=key.encode())
    aws.s3.page_size = 2
    pages = s3.get_paginator("list_objects_v2").paginate
    assert list(pages(Bucket="disk").search("Contents[].Key")) == keys
    assert pages(Bucket="disk", Delimiter="/").build_full_result()["CommonPrefixes"] == [{"Prefix": "d/"}]
    assert [s3.get_object(Bucket="disk", Key=key)["Body"].read().decode() for key in keys] == keys


def test_s3_checks_an_uploads_checksum(aws):
    put = client(aws, "s3").put_object
    assert error_of(put, Bucket="disk", Key="k", Body=b"x", ChecksumCRC32="AAAAAA==").startswith("BadDigest")


def test_a_bucket_with_object_lock_demands_a_checksum(aws):
    aws.s3.locked.add("disk")
    s3 = client(aws, "s3", {"request_checksum_calculation": "when_required"})
    assert "Object Lock" in error_of(s3.put_object, Bucket="disk", Key="k", Body=b"x")


def test_s3_unwraps_chunks_and_finds_the_checksum_in_their_trailer(aws):
    aws.s3.locked.add("disk")
    s3 = client(aws, "s3")

    def use_trailer(params, **_):
        """botocore does this by itself over HTTPS."""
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
    aws.s3.latency = 0.05
    aws.s3.bytes_per_second = 10_000_000
    began = time.monotonic()
    assert len(requests.get(f"{aws.url}/disk/k").content) == 1_000_000
    assert time.monotonic() - began >= 0.15


def test_a_stack_takes_one_signal_and_only_while_it_waits(aws):
    aws.add_stack()
    signal = client(aws, "cloudformation").signal_resource
    assert "does not exist" in error_of(signal, **{**SIGNAL, "StackName": "other"})
    assert "does not exist" in error_of(signal, **{**SIGNAL, "LogicalResourceId": "Other"})
    signal(**SIGNAL)
    assert "already exists" in error_of(signal, **{**SIGNAL, "Status": "FAILURE"})
    aws.stack.status = "UPDATE_COMPLETE"
    assert error_of(signal, **SIGNAL).endswith("is in UPDATE_COMPLETE state and cannot be signaled")
    assert aws.stack.signals == ["SUCCESS"]


def test_the_instance_identity_reads_metadata_with_no_iam(aws):
    aws.add_stack(metadata={"Template": {"a": "<b>"}})
    resource = {"StackName": "web", "LogicalResourceId": "Template"}
    detail = client(aws, "cloudformation").describe_stack_resource(**resource)["StackResourceDetail"]
    assert json.loads(detail["Metadata"]) == {"a": "<b>"}

    aws.policy = {"Statement": []}
    reply = as_instance(aws, "DescribeStackResource", **resource)["DescribeStackResourceResponse"]
    assert reply["DescribeStackResourceResult"]["StackResourceDetail"]["Metadata"] == detail["Metadata"]


def test_the_instance_identity_signals_with_no_iam(aws):
    aws.add_stack()
    aws.policy = {"Statement": []}

    as_instance(aws, "SignalResource", **SIGNAL)

    assert aws.stack.signals == ["SUCCESS"]
    assert aws.calls[-1].auth == "identity"


def test_an_identity_document_that_was_rewritten_is_denied(aws):
    aws.add_stack()
    reply = as_instance(aws, "SignalResource", lambda document: document.replace(b" :", b":"), **SIGNAL)
    assert reply["Error"]["Code"] == "AccessDenied"
    assert aws.stack.signals == []


def test_a_stack_may_refuse_the_instance_identity(aws):
    aws.add_stack()
    aws.stack.identity_auth = False
    reply = as_instance(aws, "SignalResource", **SIGNAL)
    assert "is not allowed to call" in reply["Error"]["Message"]
    assert aws.stack.signals == []


def test_a_wait_handle_takes_only_its_exact_url_without_a_content_type(aws):
    url = aws.wait_handle()
    body = {"Status": "SUCCESS", "Reason": "ok", "UniqueId": ID, "Data": ""}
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
    assert "No active Lifecycle Action" in error_of(complete, **hook_params("one", "CONTINUE"))
    aws.group.open_hooks()
    complete(**hook_params("one", "CONTINUE"))
    for name in ("one", "drain"):
        assert "No active Lifecycle Action" in error_of(complete, **hook_params(name, "CONTINUE"))
    [described] = scaling.describe_auto_scaling_instances(InstanceIds=[ID])["AutoScalingInstances"]
    assert described["LifecycleState"] == "Pending:Wait"
    complete(**hook_params("two", "ABANDON"))
    assert aws.group.state == "Terminating:Wait"
    assert aws.group.target == "Terminated"
    complete(**hook_params("drain", "CONTINUE"))
    assert aws.group.state == "Terminating:Proceed"


def test_a_hook_times_out_from_its_last_heartbeat(aws):
    # No timer can fire while the lock is held, so the heartbeat is in time however slow the machine is.
    with aws.timeline.lock:
        group = aws.add_group(hooks=[Hook("bootstrap-launch", heartbeat_timeout=1)])
        time.sleep(0.1)
        beat_at = time.time()
        group.heartbeat(group.hooks[0])

    until(lambda: group.state == "Terminating:Proceed")

    assert aws.events[-1].time - beat_at >= 0.99
    assert group.results == []


def test_a_heartbeat_is_recorded(aws):
    aws.add_group()
    client(aws, "autoscaling").record_lifecycle_action_heartbeat(**hook_params())
    assert aws.group.heartbeats == ["bootstrap-launch"]


def test_a_groups_hooks_are_described(aws):
    aws.add_group(hooks=[Hook("up", heartbeat_timeout=60)])
    [hook] = client(aws, "autoscaling").describe_lifecycle_hooks(AutoScalingGroupName="web-group")["LifecycleHooks"]
    assert hook["LifecycleHookName"] == "up"
    assert hook["HeartbeatTimeout"] == 60


def test_a_warm_pool_fires_the_launch_hook_twice_and_takes_the_instance_back(aws):
    group = aws.add_group(hooks=[Hook("up"), Hook("down", "terminate")], warm_pool="Running")
    scaling = client(aws, "autoscaling")
    for move, name, waiting, target in [
        (lambda: None, "up", "Warmed:Pending:Wait", "Warmed:Running"),
        (group.leave_warm_pool, "up", "Pending:Wait", "InService"),
        (lambda: group.scale_in(to_warm_pool=True), "down", "Warmed:Pending:Wait", "Warmed:Running"),
    ]:
        move()
        assert group.state == waiting
        assert group.target == target
        scaling.complete_lifecycle_action(**hook_params(name, "CONTINUE"))
        assert group.state == target
    pool = scaling.describe_warm_pool(AutoScalingGroupName="web-group")["WarmPoolConfiguration"]
    assert pool["InstanceReusePolicy"] == {"ReuseOnScaleIn": True}


def test_health_respects_the_grace_period_by_default(aws):
    aws.add_group(state="InService")
    mark = client(aws, "autoscaling").set_instance_health
    assert "grace period" in error_of(mark, InstanceId=ID, HealthStatus="Unhealthy")
    mark(InstanceId=ID, HealthStatus="Unhealthy", ShouldRespectGracePeriod=False)
    assert aws.group.health == ["Unhealthy"]


def test_a_parameter_has_versions_and_is_decrypted_only_on_request(aws):
    aws.parameters.put("/db", "old")
    aws.parameters.put("/db", "new", secure=True)
    ssm = client(aws, "ssm")
    assert ssm.get_parameter(Name="/db")["Parameter"]["Value"] != "new"
    assert ssm.get_parameter(Name="/db:1")["Parameter"]["Value"] == "old"
    assert ssm.get_parameter(Name="/db", WithDecryption=True)["Parameter"]["Value"] == "new"


def test_a_secret_is_read_by_its_arn_at_the_version_that_was_described(aws):
    aws.secrets.put("key", b"\xff")
    secrets = client(aws, "secretsmanager")
    described = secrets.describe_secret(SecretId="key")
    value = secrets.get_secret_value(SecretId=described["ARN"])
    assert value["SecretBinary"] == b"\xff"
    assert list(described["VersionIdsToStages"]) == [value["VersionId"]]


def test_a_missing_secret_is_not_found(aws):
    read = client(aws, "secretsmanager").get_secret_value
    assert error_of(read, SecretId="none").startswith("ResourceNotFoundException")


@pytest.fixture
def statements(aws):
    """The statements of a narrow policy, which is in force. A test may add to them."""
    aws.instance.region = "cn-north-1"
    aws.add_group()
    aws.add_stack()
    aws.secrets.put("db", "x")
    tagged = {"StringEquals": {"autoscaling:ResourceTag/aws:cloudformation:stack-name": "web"}}
    statements = [
        statement("s3:Get*", "arn:aws-cn:s3:::disk/*"),
        statement("s3:*", "arn:aws-cn:s3:::disk/private", "Deny"),
        statement("s3:ListBucket", "arn:aws-cn:s3:::disk", Condition={"StringLike": {"s3:prefix": "app/*"}}),
        statement("secretsmanager:GetSecretValue", "arn:aws-cn:secretsmanager:*:*:secret:db-??????"),
        statement("autoscaling:*", "arn:aws-cn:autoscaling:*:autoScalingGroupName/web-*", Condition=tagged),
    ]
    aws.policy = {"Statement": statements}
    return statements


def test_the_role_may_make_the_calls_that_its_policy_allows(aws, statements):
    client(aws, "secretsmanager").get_secret_value(SecretId="db")
    client(aws, "s3").list_objects_v2(Bucket="disk", Prefix="app/")
    client(aws, "autoscaling").record_lifecycle_action_heartbeat(**hook_params())
    assert [call.status for call in aws.calls] == [200, 200, 200]


@pytest.mark.parametrize(
    ("service", "operation", "params"),
    [
        ("autoscaling", "record_lifecycle_action_heartbeat", hook_params()),
        ("autoscaling", "describe_auto_scaling_instances", {}),
        ("s3", "list_objects_v2", {"Bucket": "disk"}),
        ("s3", "get_object", {"Bucket": "disk", "Key": "missing"}),
    ],
)
def test_the_role_is_denied_any_other_call(aws, statements, service, operation, params):
    aws.group.tags.clear()
    call = getattr(client(aws, service), operation)
    assert error_of(call, **params).startswith("AccessDenied")
    assert aws.calls[-1].denied


def test_a_role_that_may_list_learns_that_a_key_is_missing_unless_it_is_denied_outright(aws, statements):
    statements.append(statement("s3:ListBucket", "*"))
    get = client(aws, "s3").get_object
    assert error_of(get, Bucket="disk", Key="missing").startswith("NoSuchKey")
    assert error_of(get, Bucket="disk", Key="private").startswith("AccessDenied")


def test_the_roles_policy_does_not_bind_a_user(aws, statements):
    keys = {name.lower(): value for name, value in aws.user_credentials.items() if "KEY" in name}
    scaling = client(aws, "autoscaling", aws_session_token=None, **keys)
    assert scaling.describe_auto_scaling_instances()["AutoScalingInstances"]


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
        assert error_of(call, **params).startswith(f"{code}:")


def test_a_fault_skips_then_hits_then_ends(aws):
    aws.inject(Fault("unauthorized", "imds", times=1, after=1))
    assert [imds(aws, "meta-data/mac").status_code for _ in range(3)] == [200, 401, 200]


@pytest.mark.parametrize(("kind", "heard"), [("reset", []), ("lose_reply", ["SUCCESS"])])
def test_a_reset_comes_before_the_act_and_a_lost_reply_after_it(aws, kind, heard):
    aws.add_stack()
    aws.inject(Fault(kind, "cloudformation", times=1))
    with pytest.raises(BotoCoreError):
        client(aws, "cloudformation").signal_resource(**SIGNAL)
    assert aws.stack.signals == heard


def test_a_body_can_be_cut_short(aws):
    aws.s3.put("disk", "k", b"0123456789")
    aws.inject(Fault("short_body", "s3"))
    with pytest.raises(BotoCoreError):
        client(aws, "s3").get_object(Bucket="disk", Key="k")["Body"].read()


def test_a_call_can_hang(aws):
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
    ec2 = client(aws, "ec2")
    own = [{"Name": "resource-id", "Values": [ID]}]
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
    assert aws.stack.status == "CREATE_COMPLETE"
    assert aws.group.state == "Pending"


def test_a_failure_inside_the_simulator_is_not_lost(aws):
    with pytest.raises(ZeroDivisionError), SimulatedAws() as other:
        other.on_call = lambda call, moment: 1 / 0
        assert token(other).status_code == 500


def test_a_call_whose_client_dies_before_the_act_has_no_effect(aws):
    url = aws.wait_handle()
    body = '{"Status": "SUCCESS", "Reason": "", "UniqueId": "i", "Data": ""}'
    request = f"PUT {url.removeprefix(aws.url)} HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    with socket.create_connection((aws.host, aws.port)) as connection:
        aws.on_call = lambda call, moment: connection.shutdown(socket.SHUT_WR)
        connection.sendall(request.encode())
        with pytest.raises(ConnectionResetError):
            connection.recv(1)
    assert len(aws.calls) == 1
    assert aws.wait_handle_signals == []
