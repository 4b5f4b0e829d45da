"""What an s3:// URL names, and what S3's answers are taken to mean."""

import hashlib
import random
import tempfile

import pytest
from relay import Relay

from agent.aws import download
from agent.aws.connection import Aws
from agent.aws.download import PART_BYTES, download_small
from agent.aws.s3_names import Object, is_prefix
from agent.config.sources import beside
from agent.deadline import Deadline
from agent.errors import AgentError
from agent.inputs.survey import OBJECT, Input
from agent.inputs.versions import version_of
from agent.tools.simulator import Fault

POINT = "arn:aws:s3:eu-west-1:111122223333:accesspoint/boot"
OUTPOST = "arn:aws:s3-outposts:eu-west-1:111122223333:outpost/op-1/accesspoint/boot"


@pytest.mark.parametrize(
    ("url", "named"),
    [
        ("s3://b/a/k", ("b", "a/k", None)),
        ("s3://b/k?versionId=3/L4+q.x_/", ("b", "k", "3/L4+q.x_/")),
        ("s3://b/k?x=1", ("b", "k?x=1", None)),
        ("s3://b/k?versionid=1", ("b", "k?versionid=1", None)),
        ("s3://b/k?x=1&versionId=1", ("b", "k?x=1&versionId=1", None)),
        ("s3://b/k?versionId=1?versionId=null", ("b", "k?versionId=1", "null")),
        (f"s3://{POINT}/a/k?versionId=1", (POINT, "a/k", "1")),
        (f"s3://{OUTPOST}/k", (OUTPOST, "k", None)),
    ],
)
def test_what_a_url_names(url, named):
    source = Object.parse(url)
    assert (source, str(source), source.problem(), is_prefix(url)) == (named, url, "", False)


@pytest.mark.parametrize(
    ("item", "whole"),
    [
        ("base.yaml", "s3://b/web/base.yaml"),
        ("../base.yaml?versionId=a//b/", "s3://b/base.yaml?versionId=a//b/"),
    ],
)
def test_an_include_is_beside_its_parent_and_has_its_own_version(item, whole):
    assert beside("s3://b/web/config.yaml?versionId=3/L4", item) == beside("s3://b/web/config.yaml", item) == whole


def test_a_version_is_read_whole_whatever_came_after_it(aws, connection):
    aws.s3.versioned.add("b")
    old = aws.s3.put("b", "k", bytes(PART_BYTES) + b"old")
    aws.s3.put("b", "k", b"new")
    aws.s3.delete("b", "k")
    aws.policy = {"Statement": [{"Effect": "Allow", "Action": "s3:GetObjectVersion", "Resource": "*"}]}
    content, version = download_small(connection, f"s3://b/k?versionId={old.version}", 2 * PART_BYTES, Deadline(60))
    assert (content == old.content, version) == (True, old.etag.strip('"'))
    for url, said in [
        ("s3://b/k?versionId=other", "either the version is missing or the permission is"),
        ("s3://b/k?versionId=other", "s3:GetObjectVersion on b"),
        ("s3://b/k?versionId=", "has nothing after ?versionId="),
        ("s3://b/k/?versionId=1", "is a prefix"),
    ]:
        with pytest.raises(AgentError) as caught:
            download_small(connection, url, 10, Deadline(60))
        assert said in f"{caught.value.message} {caught.value.hint}"


def test_a_download_rides_out_faults_and_a_broken_part_is_retried_alone(aws, connection, monkeypatch):
    monkeypatch.setattr(download, "PART_BYTES", 1000)
    contents = {"large": random.Random(1).randbytes(2500), "small": b"x" * 900}
    for kind in ("reset", "throttle", "error", "short_body"):
        aws.inject(Fault(kind, "s3", times=1, when=lambda call: call.params["Key"] == "small"))
    aws.inject(Fault("short_body", "s3", times=1, when=lambda call: call.params["Range"].startswith("bytes=1000-")))
    for key, content in contents.items():
        aws.s3.put("b", key, content)
        with tempfile.TemporaryFile() as file:
            got = download.download(connection, f"s3://b/{key}", file.fileno(), Deadline(60), hashed=True)
            assert (file.read(), got.sha256) == (content, hashlib.sha256(content).hexdigest())
    assert [call.params.get("Key") for call in aws.calls].count("large") == 4


@pytest.mark.parametrize("url", ["s3://b/k", "s3://b/k?versionId=null"])
def test_an_object_that_is_replaced_in_mid_download_is_never_mixed(aws, connection, monkeypatch, url):
    monkeypatch.setattr(download, "PART_BYTES", 1000)
    aws.s3.put("b", "k", b"o" * 2500)
    aws.on_call = lambda call, moment: (
        (call.action, moment) == ("GetObject", "after") and aws.s3.put("b", "k", b"n" * 2500)
    )
    assert download_small(connection, url, 3000, Deadline(60))[0] == b"n" * 2500


def test_a_look_at_an_object_gets_its_reason_as_a_download_would(aws, connection, monkeypatch):
    def look(url):
        try:
            return version_of(Input(OBJECT, url, optional=True), connection, Deadline(60))
        except AgentError as error:
            return error.answer

    etag = aws.s3.put("b", "k", b"").etag.strip('"')
    assert [look(url) for url in ("s3://b/k", "s3://b/none", "s3://typo/k")] == [etag, "absent", "NoSuchBucket"]
    aws.s3.can_list = False
    assert look("s3://b/none") == "absent"
    aws.instance.expire_credentials()
    assert look("s3://b/k") == etag
    for name, value in aws.user_credentials.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
    assert look("s3://b/k") == "SignatureDoesNotMatch"
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "MISTYPED")
    assert look("s3://b/k") == "InvalidAccessKeyId"


def test_an_upload_passes_object_lock_in_any_region_with_or_without_tls(aws, connection, tls, monkeypatch):
    aws.s3.regions["logs"] = "eu-west-1"
    aws.s3.locked.add("logs")
    with Relay(aws.port, tls) as secure:
        for url, body in ((aws.url, b"plain"), (secure.url, bytes(3 << 20)), (secure.url, b"")):
            monkeypatch.setenv("AWS_ENDPOINT_URL", url)
            connection.call("s3", "put_object", Deadline(60), Bucket="logs", Key="k", Body=body)
            assert aws.s3.get("logs", "k") == body


def test_us_east_1_is_reached_by_its_regional_name(connection, monkeypatch):
    def address():  # only worked out: nothing connects
        return Aws(None).endpoint("s3", Deadline(), "us-east-1")

    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert address() == "https://s3.us-east-1.amazonaws.com"
    monkeypatch.setenv("AWS_S3_US_EAST_1_REGIONAL_ENDPOINT", "legacy")
    assert address() == "https://s3.amazonaws.com"
