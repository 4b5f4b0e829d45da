"""What an s3:// URL names, and what S3's answers are taken to mean."""

import hashlib
import random
import tempfile

import pytest
from relay import Relay

from agent.aws import download, object_download
from agent.aws.connection import Aws
from agent.aws.download import download_small
from agent.aws.object_download import PART_BYTES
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
    assert source == named
    assert str(source) == url
    assert source.problem() == ""
    assert not is_prefix(url)


@pytest.mark.parametrize(
    ("item", "whole"),
    [
        ("base.yaml", "s3://b/web/base.yaml"),
        ("../base.yaml?versionId=a//b/", "s3://b/base.yaml?versionId=a//b/"),
    ],
)
def test_an_include_is_beside_its_parent_and_has_its_own_version(item, whole):
    assert beside("s3://b/web/config.yaml?versionId=3/L4", item) == beside("s3://b/web/config.yaml", item) == whole


@pytest.fixture
def old_version(aws):
    """A version of an object that was since replaced and then deleted. The role may read only versions."""
    aws.s3.versioned.add("b")
    old = aws.s3.put("b", "k", bytes(PART_BYTES) + b"old")
    aws.s3.put("b", "k", b"new")
    aws.s3.delete("b", "k")
    aws.policy = {"Statement": [{"Effect": "Allow", "Action": "s3:GetObjectVersion", "Resource": "*"}]}
    return old


def test_a_version_is_read_whole_whatever_came_after_it(connection, old_version):
    url = f"s3://b/k?versionId={old_version.version}"

    content, version = download_small(connection, url, 2 * PART_BYTES, Deadline(60))

    assert content == old_version.content
    assert version == old_version.etag.strip('"')


@pytest.mark.parametrize(
    ("url", "explanation"),
    [
        ("s3://b/k?versionId=other", "either the version is missing or the permission is"),
        ("s3://b/k?versionId=other", "s3:GetObjectVersion on b"),
        ("s3://b/k?versionId=", "has nothing after ?versionId="),
        ("s3://b/k/?versionId=1", "is a prefix"),
    ],
)
def test_a_version_that_cannot_be_read_is_explained(connection, old_version, url, explanation):
    with pytest.raises(AgentError) as caught:
        download_small(connection, url, 10, Deadline(60))
    assert explanation in f"{caught.value.message} {caught.value.hint}"


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(object_download, "PART_BYTES", 1000)


def assert_arrives_whole(aws, connection, content):
    aws.s3.put("b", "k", content)
    with tempfile.TemporaryFile() as file:
        downloaded = download.download(connection, "s3://b/k", file.fileno(), Deadline(60), hashed=True)
        assert file.read() == content
    assert downloaded.sha256 == hashlib.sha256(content).hexdigest()


def test_a_download_rides_out_faults(aws, connection):
    for kind in ("reset", "throttle", "error", "short_body"):
        aws.inject(Fault(kind, "s3", times=1))
    assert_arrives_whole(aws, connection, b"x" * 900)


def test_a_broken_part_is_retried_alone(aws, connection, small_parts):
    aws.inject(Fault("short_body", "s3", times=1, when=lambda call: call.params["Range"].startswith("bytes=1000-")))

    assert_arrives_whole(aws, connection, random.Random(1).randbytes(2500))

    reads = [call for call in aws.calls if call.params.get("Key") == "k"]
    assert len(reads) == 4  # There are three parts, and one retry.


def test_a_link_that_breaks_within_every_block_still_delivers(aws, connection, tls, monkeypatch):
    with Relay(aws.port, tls, breaks_after=object_download.BLOCK_BYTES * 3 // 4) as link:
        monkeypatch.setenv("AWS_ENDPOINT_URL", link.url)
        assert_arrives_whole(aws, connection, random.Random(1).randbytes(object_download.BLOCK_BYTES))
    assert link.connections > 1


@pytest.mark.parametrize("url", ["s3://b/k", "s3://b/k?versionId=null"])
def test_an_object_that_is_replaced_in_mid_download_is_never_mixed(aws, connection, small_parts, url):
    def replace_after_each_read(call, moment):
        if call.action == "GetObject" and moment == "after":
            aws.s3.put("b", "k", b"n" * 2500)

    aws.s3.put("b", "k", b"o" * 2500)
    aws.on_call = replace_after_each_read

    content, _ = download_small(connection, url, 3000, Deadline(60))

    assert content == b"n" * 2500


@pytest.fixture
def etag(aws):
    """That of s3://b/k, which is empty."""
    return aws.s3.put("b", "k", b"").etag.strip('"')


def version_of_optional(connection, url):
    return version_of(Input(OBJECT, url, optional=True), connection, Deadline(60))


def test_an_objects_version_is_its_etag_even_once_the_credentials_have_expired(aws, connection, etag):
    assert version_of_optional(connection, "s3://b/k") == etag
    aws.instance.expire_credentials()
    assert version_of_optional(connection, "s3://b/k") == etag


@pytest.mark.parametrize("can_list", [True, False])
def test_a_missing_key_is_absent(aws, connection, etag, can_list):
    aws.s3.can_list = can_list
    assert version_of_optional(connection, "s3://b/none") == "absent"


def test_a_missing_bucket_is_not_taken_for_an_absent_key(connection):
    with pytest.raises(AgentError) as caught:
        version_of_optional(connection, "s3://typo/k")
    assert caught.value.answer == "NoSuchBucket"


@pytest.mark.parametrize(
    ("mistyped", "answer"),
    [("AWS_SECRET_ACCESS_KEY", "SignatureDoesNotMatch"), ("AWS_ACCESS_KEY_ID", "InvalidAccessKeyId")],
)
def test_mistyped_credentials_are_not_taken_for_an_absent_key(aws, connection, etag, monkeypatch, mistyped, answer):
    for name, value in aws.user_credentials.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv(mistyped, "MISTYPED")

    with pytest.raises(AgentError) as caught:
        version_of_optional(connection, "s3://b/k")
    assert caught.value.answer == answer


@pytest.mark.parametrize(("scheme", "size"), [("http", 5), ("https", 3 << 20), ("https", 0)])
def test_an_upload_passes_object_lock_in_any_region(aws, connection, tls, monkeypatch, scheme, size):
    aws.s3.regions["logs"] = "eu-west-1"
    aws.s3.locked.add("logs")
    body = bytes(size)

    with Relay(aws.port, tls) as secure:
        monkeypatch.setenv("AWS_ENDPOINT_URL", secure.url if scheme == "https" else aws.url)
        connection.call("s3", "put_object", Deadline(60), Bucket="logs", Key="k", Body=body)

    assert aws.s3.get("logs", "k") == body


def test_us_east_1_is_reached_by_its_regional_name(connection, monkeypatch):
    def address():
        """The address is only worked out: nothing connects to it."""
        return Aws(None).endpoint("s3", Deadline(), "us-east-1")

    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert address() == "https://s3.us-east-1.amazonaws.com"
    monkeypatch.setenv("AWS_S3_US_EAST_1_REGIONAL_ENDPOINT", "legacy")
    assert address() == "https://s3.amazonaws.com"
