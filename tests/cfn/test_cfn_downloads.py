"""cfn-init downloads `files` and `sources`, each with the credentials that the metadata gives it."""

import base64
import gzip
import io
import json
import os
import zipfile
from collections import defaultdict
from types import SimpleNamespace

import pytest
from harness.cfn import metadata, metadata_file, note
from init_support import mode_of, proxy_server, tar_of

from agent.cfn.downloads import s3_object
from agent.tools.simulator import Fault


def zip_from_windows():
    entry = zipfile.ZipInfo("from-windows")
    entry.create_system = 0
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr(entry, "x")
    return data.getvalue()


@pytest.fixture(scope="module")
def shared_web():
    with proxy_server() as server:
        yield server


@pytest.fixture(scope="module")
def run(shared_host, shared_aws, shared_web):
    """One call of cfn-init, with a download of each kind."""
    host = shared_host
    aws = shared_aws
    web = shared_web
    keys = aws.user_credentials
    region = aws.instance.region

    tar = tar_of({"top/shared": 0o2775})
    aws.s3.put("by-role", "site.zip", zip_from_windows())
    aws.s3.put("by-role", "a b+c", b"role {{x}}")
    aws.s3.versioned.add("by-keys")
    version = aws.s3.put("by-keys", "k", b"keys").version
    aws.s3.regions["by-keys"] = "ap-south-1"
    aws.inject(Fault("error", "s3", times=1))

    etag = {"ETag": '"9dd4e461268c8034f5c8564e155c67a6"'}  # This is the MD5 of "x".
    web.pages = {
        "http://github.com/acme/app/tarball/main": [(200, tar, {})],
        "http://github.com/acme/app/archive/main.tar.gz": [(200, tar, {})],
        "http://private.test:81/f": [(200, b"basic", {})],
        "http://private.test/f": [(404, b"", {}), (503, b"", {}), (200, b"late", {})],
        "http://unlisted.s3.amazonaws.com/f": [(200, b"damaged", etag), (200, b"x", etag)],
        "http://unlisted.s3.amazonaws.com/kms": [(200, b"kms", {**etag, "x-amz-server-side-encryption": "aws:kms"})],
    }

    files = {
        "WORK/role": {"source": f"https://by-role.s3.{region}.amazonaws.com/a+b%2Bc", "context": {"x": 1}},
        "WORK/keys": {"source": f"https://s3.amazonaws.com/by-keys/k?versionId={version}", "authentication": "k"},
        "WORK/basic": {"source": "http://private.test:81/f", "authentication": "no such entry"},
        "WORK/late": {"source": "http://private.test/f", "encoding": "base64"},
        "WORK/anonymous": {"source": "http://unlisted.s3.amazonaws.com/f"},
        "WORK/kms": {"source": "http://unlisted.s3.amazonaws.com/kms"},
    }
    config = {
        "files": files,
        "sources": {
            "WORK/tarball": "http://github.com/acme/app/tarball/main",
            "WORK/archive": "http://github.com/acme/app/archive/main.tar.gz",
            "WORK/zip": f"https://s3-{region}.amazonaws.com/by-role/site.zip",
        },
        "commands": {"leak": {"command": "echo hunter2-password"}},
    }
    entries = {
        "r": {"type": "s3", "roleName": aws.instance.role, "buckets": "by-role"},
        "k": {"type": "S3", "accessKeyId": keys["AWS_ACCESS_KEY_ID"], "secretKey": keys["AWS_SECRET_ACCESS_KEY"]},
        "b": {"type": "Basic", "username": "me", "password": "hunter2-password", "uris": ["private.test:81"]},
        "useless": {"type": "S3", "buckets": ["unlisted"]},
    }

    result = host.agent("cfn-init", metadata_file(host, {"config": config}, Authentication=entries), env=web.env)

    assert result.code == 0, result.output
    return SimpleNamespace(host=host, aws=aws, web=web, version=version, result=result)


@pytest.mark.parametrize(
    ("name", "text"),
    [("role", "role 1"), ("keys", "keys"), ("basic", "basic"), ("late", "late"), ("anonymous", "x"), ("kms", "kms")],
)
def test_each_file_arrives(run, name, text):
    assert (run.host.work / name).read_text() == text


def test_each_bucket_is_read_with_its_own_credentials(run):
    reads = {(call.params["Bucket"], call.auth) for call in run.aws.calls if call.action == "GetObject"}
    assert reads == {("by-role", "role"), ("by-keys", "user")}


def test_the_version_in_a_url_is_asked_for(run):
    assert any(call.params.get("versionId") == run.version for call in run.aws.calls)


def test_a_password_goes_only_to_its_own_host_and_port(run):
    basic = "Basic " + base64.b64encode(b"me:hunter2-password").decode()
    sent = {url: header for url, header in run.web.authorizations.items() if header}
    assert sent == {"http://private.test:81/f": basic}


def test_a_password_is_in_no_log(run):
    for log in (run.host.root / "var/log").rglob("*.*"):
        assert b"hunter2" not in log.read_bytes(), log


def test_an_entry_that_cannot_be_used_is_warned_of(run):
    assert 'authentication "useless" is ignored' in run.result.stderr


@pytest.mark.parametrize("path", ["tarball/shared", "archive/top/shared"])
def test_modes_are_kept_and_only_a_github_tarball_loses_its_top_directory(run, path):
    assert mode_of(run.host.work / path) == 0o2775


def test_root_keeps_the_owners_in_an_archive(run):
    owner = 4321 if os.geteuid() == 0 else os.geteuid()
    assert (run.host.work / "tarball/shared").stat().st_uid == owner


def test_a_file_that_was_zipped_on_windows_is_readable(run):
    assert mode_of(run.host.work / "zip/from-windows") == 0o644


def test_the_proxy_flag_is_for_cloudformation_alone(host, aws, web):
    detail = {"Metadata": json.dumps(metadata(host, {"config": note("[$http_proxy]")}))}
    reply = {"DescribeStackResourceResponse": {"DescribeStackResourceResult": {"StackResourceDetail": detail}}}
    web.pages = defaultdict(lambda: [(200, json.dumps(reply).encode(), {})])
    flags = ["-s", "web", "-r", "Group", "-u", "http://cloudformation.test", "--http-proxy", web.env["http_proxy"]]

    assert host.agent("cfn-init", *flags) == (0, "", "")

    [(url, authorization)] = web.authorizations.items()
    assert url.startswith("http://cloudformation.test/?Action=DescribeStackResource&")
    assert authorization.startswith("CFN_V1 ")
    assert host.lines("order") == ["[]"]


@pytest.mark.parametrize(
    ("host_name", "region"),
    [
        ("s3.amazonaws.com", ""),
        ("s3-external-1.amazonaws.com", ""),
        ("s3.eu-west-1.amazonaws.com", "eu-west-1"),
        ("s3-us-gov-west-1.amazonaws.com", "us-gov-west-1"),
        ("s3-fips.us-east-2.amazonaws.com", "fips-us-east-2"),
        ("s3.dualstack.eu-west-1.amazonaws.com", "eu-west-1"),
        ("s3.cn-north-1.amazonaws.com.cn", "cn-north-1"),
    ],
)
def test_every_form_of_s3_url(host_name, region):
    expected = ("my.s3.bucket", "a/b", region, "")
    assert s3_object(f"https://my.s3.bucket.{host_name}/a/b") == expected
    assert s3_object(f"https://{host_name}/my.s3.bucket/a/b") == expected
    assert s3_object(f"https://{host_name}.example.com/my.s3.bucket/a/b") is None


@pytest.mark.parametrize(
    ("body", "code", "lines"), [(gzip.compress(b"port=80"), 0, ["port=80"]), (b"port=80", 1, [])], ids=["gzip", "not"]
)
def test_a_file_that_a_web_server_has_compressed_is_never_stored_as_it_was_sent(host, web, body, code, lines):
    web.pages["http://cdn.example/app.conf"] = [(200, body, {"Content-Encoding": "gzip"})]
    init = {"config": {"files": {"WORK/app.conf": {"source": "http://cdn.example/app.conf"}}}}

    result = host.agent("cfn-init", metadata_file(host, init), env=web.env)

    assert result.code == code, result.output
    assert host.lines("app.conf") == lines, result.output
