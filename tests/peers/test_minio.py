"""The agent against an S3 that we did not write, with keys that can do only what `policy` prints.

IMDS and the listeners are still the simulator's.
"""

import hashlib
import json
import random
import socket
import subprocess
import urllib.request
from pathlib import Path

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import ClientError
from harness import until

from agent.tools.simulator import SimulatedAws
from agent.tools.simulator.instance import Keys

MINIO = Path(__file__).parents[2] / ".cache/minio/bin/minio"
ADMIN = {"AWS_ACCESS_KEY_ID": "test-admin", "AWS_SECRET_ACCESS_KEY": "test-admin-secret"}
ODD_KEYS = ["a b+c.txt", "100%25 & more?.txt", "día/日本語#1", "deep/er/key=value;x", "k?versionId=1", "empty"]


def make_client(service, url, keys):
    session = boto3.session.Session(keys["AWS_ACCESS_KEY_ID"], keys["AWS_SECRET_ACCESS_KEY"], region_name="us-east-1")
    config = Config(proxies={}, retries={"total_max_attempts": 1}, request_checksum_calculation="when_required")
    return session.client(service, endpoint_url=url, config=config)


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    assert MINIO.exists(), "run tests/peers/install-minio"
    home = tmp_path_factory.mktemp("minio")
    with socket.create_server(("127.0.0.1", 0)) as spare:
        address = f"127.0.0.1:{spare.getsockname()[1]}"
    env = {
        "HOME": str(home),
        "PATH": "/usr/bin:/bin",
        "MINIO_ROOT_USER": ADMIN["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": ADMIN["AWS_SECRET_ACCESS_KEY"],
        **dict.fromkeys(("MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"), "off"),
    }
    server = subprocess.Popen([MINIO, "server", "--quiet", "--address", address, home / "data"], env=env)

    def is_ready():
        assert server.poll() is None, "MinIO did not start"
        try:
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with direct.open(f"http://{address}/minio/health/cluster", timeout=5):
                return True
        except OSError:
            return False

    try:
        until(is_ready)
        yield f"http://{address}"
    finally:
        server.kill()
        server.wait()


@pytest.fixture
def s3(minio, host):
    """The administrator's client. The agent is pointed at MinIO, and gets no keys for it yet."""
    host.env["AWS_ENDPOINT_URL_S3"] = minio
    return make_client("s3", minio, ADMIN)


def from_laptop(host, *arguments, **changes):
    return host.agent(*arguments, env={**ADMIN, "AWS_REGION": "us-east-1", **changes})


def give_role(host, aws, minio, source):
    """IMDS hands out keys from MinIO's STS, bound to the policy's statements for S3: MinIO knows no others."""
    printed = from_laptop(host, "policy", source)
    assert printed.code == 0, printed.output
    policy = json.loads(printed.stdout)
    policy["Statement"] = [each for each in policy["Statement"] if each["Action"][0].startswith("s3:")]
    request = {"RoleArn": "arn:aws:iam::111122223333:role/web", "RoleSessionName": "web", "Policy": json.dumps(policy)}
    keys = make_client("sts", minio, ADMIN).assume_role(**request)["Credentials"]
    aws.instance.keys.append(
        Keys(keys["AccessKeyId"], keys["SecretAccessKey"], keys["SessionToken"], keys["Expiration"].timestamp())
    )


def put_config(s3, host, bucket, config):
    return s3.put_object(Bucket=bucket, Key="web.yaml", Body=Path(host.config(config)).read_bytes())


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def permissions(host):
    findings = json.loads(host.agent("doctor", "--json").stdout)["findings"]
    return [(each["state"], each["detail"]) for each in findings if "s3://" in each["detail"]]


def test_objects_of_every_shape_arrive_and_the_tools_agree_about_them(host, aws, minio, s3, tmp_path):
    s3.create_bucket(Bucket="releases")
    large = random.Random(1).randbytes(1 << 20) * 17 + b"the end"
    (tmp_path / "large").write_bytes(large)
    s3.upload_file(str(tmp_path / "large"), "releases", "large")
    assert "-" in s3.head_object(Bucket="releases", Key="large")["ETag"], "it should have gone up in parts"
    contents = {key: b"" if key == "empty" else key.encode() for key in ODD_KEYS}
    for key, content in {**contents, "folder/": b""}.items():
        s3.put_object(Bucket="releases", Key=f"odd +é/{key}", Body=content)
    # Alone, no key has a ?, as MinIO does not know IAM's ${?}.
    for key in ("odd +é-sibling", "one a+b%20x"):
        s3.put_object(Bucket="releases", Key=key, Body=b"alone")
    steps = [
        {"fetch": "s3://releases/large", "to": "WORK/large", "sha256": hashlib.sha256(large).hexdigest()},
        {"fetch": "s3://releases/odd +é/", "to": "WORK/prefix", "template": True},
        {"fetch": "s3://releases/odd +é/empty", "to": "WORK/singly/"},
        {"fetch": "s3://releases/one a+b%20x", "to": "WORK/singly/"},
        {"fetch": "s3://releases/absent", "to": "WORK/singly/", "optional": True},
    ]
    source = "s3://releases/web.yaml"
    put_config(s3, host, "releases", json.dumps({"steps": steps}, ensure_ascii=False))
    give_role(host, aws, minio, source)

    result = host.agent("run", source)

    assert result.code == 0, result.output
    assert (host.work / "large").read_bytes() == large
    assert files_in(host.work / "prefix") == contents
    assert files_in(host.work / "singly") == {"empty": b"", "one a+b%20x": b"alone"}
    assert "s3" not in {call.service for call in aws.calls}
    assert from_laptop(host, "fingerprint", source).stdout == f"{host.published()['fingerprint']}\n"
    assert [state for state, _ in permissions(host)] == ["ok"] * 6
    assert host.agent("drift").code == 0
    s3.put_object(Bucket="releases", Key="odd +é/new", Body=b"")
    s3.put_object(Bucket="releases", Key="large", Body=b"small")
    changes = json.loads(host.agent("drift", "--json").stdout)["changes"]
    assert [change["input"] for change in changes] == ["s3://releases/large", "s3://releases/odd +é/"]

    # The keys really are bound: they read nothing that the config did not name.
    other = host.config({"steps": [{"fetch": "s3://releases/odd +é-sibling", "to": "WORK/"}]})
    assert "AccessDenied" in host.agent("run", "--again", other).output

    local = host.config({"steps": steps[-1:]})
    wrong = from_laptop(host, "fingerprint", local, AWS_SECRET_ACCESS_KEY="mistyped")
    assert wrong.code == 1
    assert wrong.stdout == ""
    assert "SignatureDoesNotMatch" in wrong.stderr


def test_a_broken_release_leaves_evidence_under_object_lock_and_is_rolled_back(host, aws, minio, s3):
    s3.create_bucket(Bucket="boot")
    s3.put_bucket_versioning(Bucket="boot", VersioningConfiguration={"Status": "Enabled"})
    s3.create_bucket(Bucket="logs", ObjectLockEnabledForBucket=True)
    lock = {"ObjectLockEnabled": "Enabled", "Rule": {"DefaultRetention": {"Mode": "GOVERNANCE", "Days": 1}}}
    s3.put_object_lock_configuration(Bucket="logs", ObjectLockConfiguration=lock)

    def publish(word):
        app = s3.put_object(Bucket="boot", Key="app", Body=bytes(9 << 20) + f"\n{word}\n".encode())["VersionId"]
        steps = [{"fetch": f"s3://boot/app?versionId={app}", "to": "WORK/"}, {"run": "tail -n1 $WORK/app | grep good"}]
        config = put_config(s3, host, "boot", {"evidence": "s3://logs/boot/", "steps": steps})
        return f"s3://boot/web.yaml?versionId={config['VersionId']}"

    good = publish("good")
    broken = publish("broken")
    s3.delete_object(Bucket="boot", Key="app")
    give_role(host, aws, minio, broken)

    aws.add_stack()
    assert host.agent("run", broken).code == 1
    assert aws.stack.signals == ["FAILURE"]
    stored = s3.get_object(Bucket="logs", Key=f"boot/{aws.instance.id}/status.json")
    assert json.load(stored["Body"])["state"] == "failed"
    assert stored["ObjectLockMode"] == "GOVERNANCE"

    host.cut_power()
    host.agent("clean")
    aws.add_stack()
    assert host.agent("run", "--detach", good).code == 0
    digest = until(lambda: host.published().get("fingerprint"))
    assert aws.stack.signals == ["SUCCESS"]
    assert from_laptop(host, "fingerprint", good).stdout == f"{digest}\n"
    assert from_laptop(host, "fingerprint", broken).stdout not in ("", f"{digest}\n")
    assert host.agent("drift").code == 0
    assert [state for state, _ in permissions(host)] == ["ok", "ok", "skipped"]


def test_the_simulator_answers_as_minio_does(minio):
    def answers(s3, version):
        def answer(call, **request):
            try:
                reply = call(**{"Bucket": "alike", **request})
            except ClientError as error:
                return error.response["ResponseMetadata"]["HTTPStatusCode"], error.response["Error"]["Code"]
            return reply["ResponseMetadata"]["HTTPStatusCode"], reply.get("ContentRange"), reply.get("KeyCount")

        reads = {
            "a key": {"Key": "k"},
            "no key": {"Key": "none"},
            "no bucket": {"Bucket": "none", "Key": "k"},
            "a range too long": {"Key": "k", "Range": "bytes=1-99"},
            "a range past the end": {"Key": "k", "Range": "bytes=9-99"},
            "a range of nothing": {"Key": "empty", "Range": "bytes=0-0"},
            "another ETag": {"Key": "k", "IfMatch": '"other"'},
            "a version": {"Key": "k", "VersionId": version},
            "another key's version": {"Key": "empty", "VersionId": version},
            "a malformed version": {"Key": "k", "VersionId": "not an id"},
            "no null version": {"Key": "k", "VersionId": "null"},
        }
        return {
            **{f"GET {case}": answer(s3.get_object, **request) for case, request in reads.items()},
            **{f"HEAD {case}": answer(s3.head_object, **request) for case, request in reads.items()},
            "a page": answer(s3.list_objects_v2, MaxKeys=1),
            "a bad token": answer(s3.list_objects_v2, ContinuationToken="!"),
            "a bad checksum": answer(s3.put_object, Key="k", Body=b"x", ContentMD5="A" * 22 + "=="),
            "a long new key": answer(s3.put_object, Key="k/" * 513, Body=b"x"),
        }

    def stocked(s3):
        s3.put_object(Bucket="alike", Key="empty", Body=b"")
        s3.close()  # After an empty body, botocore misreads MinIO's next reply on that connection.
        return s3, s3.put_object(Bucket="alike", Key="k", Body=b"abc")["VersionId"]

    theirs = make_client("s3", minio, ADMIN)
    theirs.create_bucket(Bucket="alike")
    theirs.put_bucket_versioning(Bucket="alike", VersioningConfiguration={"Status": "Enabled"})
    with SimulatedAws() as aws:
        aws.s3.create("alike")
        aws.s3.versioned.add("alike")
        ours = make_client("s3", aws.url, aws.user_credentials)
        assert answers(*stocked(ours)) == answers(*stocked(theirs))
