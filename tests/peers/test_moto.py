"""A second opinion on the S3, SSM and Secrets Manager clients: moto's server answers, not our simulator."""

import hashlib
import json
import random

import boto3
import pytest

ODD_KEYS = ["a b+c.txt", "100%25 & more?.txt", "día/日本語#1", "deep/er/key=value;x", "empty"]


@pytest.fixture
def client(moto_url, host, monkeypatch):
    """Makes clients for the test itself, and points the agent at moto. IMDS is still ours."""
    host.env.update({f"AWS_ENDPOINT_URL_{service}": moto_url for service in ("S3", "SSM", "SECRETS_MANAGER")})
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("AWS_PROFILE", raising=False)
    session = boto3.session.Session("testing", "testing", region_name="us-east-1")
    return lambda service: session.client(service, endpoint_url=moto_url)


def put_objects(client, host, tmp_path):
    """Returns the steps that fetch them, the large one, and the others by key."""
    s3 = client("s3")
    large = random.Random(1).randbytes(1 << 20) * 9 + b"the end"
    s3.create_bucket(Bucket="releases")
    (tmp_path / "large").write_bytes(large)
    s3.upload_file(str(tmp_path / "large"), "releases", "large")
    assert "-" in s3.head_object(Bucket="releases", Key="large")["ETag"], "it should have gone up in parts"
    contents = {key: b"" if key == "empty" else key.encode() for key in ODD_KEYS}
    for key, content in {**contents, "folder/": b""}.items():
        s3.put_object(Bucket="releases", Key=f"odd/{key}", Body=content)
    s3.put_object(Bucket="releases", Key="odd-sibling", Body=b"not under the prefix")
    steps = [
        {"fetch": "s3://releases/large", "to": f"{host.work}/large", "sha256": hashlib.sha256(large).hexdigest()},
        {"fetch": "s3://releases/odd/", "to": f"{host.work}/prefix"},
        {"fetch": "s3://releases/absent", "to": f"{host.work}/absent", "optional": True},
        *({"fetch": f"s3://releases/odd/{key}", "to": f"{host.work}/singly/{key}"} for key in ODD_KEYS),
    ]
    return steps, large, contents


def test_objects_and_lookups_arrive_whole_and_a_failure_leaves_masked_evidence(client, host, aws, tmp_path):
    fetches, large, contents = put_objects(client, host, tmp_path)
    s3 = client("s3")
    ssm = client("ssm")
    secrets = client("secretsmanager")
    s3.create_bucket(Bucket="logs")
    for value in ("old", "né"):
        ssm.put_parameter(Name="/app/name", Value=value, Type="String", Overwrite=True)
    ssm.put_parameter(Name="/app/token", Value="hunter-two", Type="SecureString")
    arn = secrets.create_secret(Name="app/db", SecretString='{"password": "hunter-three"}')["ARN"]
    secrets.create_secret(Name="app/binary", SecretBinary=b"hunter-four")
    lookups = {
        "ssm('/app/name')": "né",
        "ssm('/app/name:1')": "old",
        "ssm('/app/token')": "hunter-two",
        "ssm('/app/absent', default='no parameter')": "no parameter",
        "secret('app/db', 'password')": "hunter-three",
        f"secret('{arn}', 'password')": "hunter-three",
        "secret('app/binary')": "hunter-four",
        "secret('app/absent', default='no secret')": "no secret",
    }
    steps = [
        *fetches,
        {"file": f"{host.work}/values", "content": "".join(f"{{{{ {lookup} }}}}\n" for lookup in lookups)},
        {"run": "cat $WORK/values"},
        {"fetch": "s3://logs/absent", "to": f"{host.work}/absent"},
    ]

    config = json.dumps({"evidence": "s3://logs/boot/", "steps": steps}).encode()
    s3.put_object(Bucket="releases", Key="config.yaml", Body=config)

    assert host.agent("run", "s3://releases/config.yaml").code == 1

    reason = host.published()["reason"]
    assert (host.work / "large").read_bytes() == large
    for folder in (host.work / "prefix", host.work / "singly"):
        found = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        assert found == contents
    assert not (host.work / "absent").exists()
    assert host.lines("values") == list(lookups.values())
    assert reason["code"] == "not_found"
    assert "s3://logs/absent" in reason["message"]
    keys = [entry["Key"] for entry in s3.list_objects_v2(Bucket="logs")["Contents"]]
    evidence = "".join(s3.get_object(Bucket="logs", Key=key)["Body"].read().decode() for key in keys)
    assert "old\n***\nno parameter" in evidence
    assert "hunter" not in evidence
    assert not {"s3", "ssm", "secretsmanager"} & {call.service for call in aws.calls}
