"""What is made of S3's AccessDenied, when reading an optional object and when writing evidence."""

import json

import pytest
from harness import until
from harness.one_run import outcomes

ALLOW_ALL = {"Effect": "Allow", "Action": "*", "Resource": "*"}


@pytest.fixture
def unreadable(aws):
    aws.s3.put("b", "site.conf", b"x")
    aws.policy = {"Statement": [ALLOW_ALL, {"Effect": "Deny", "Action": "s3:GetObject", "Resource": "*"}]}


def test_an_optional_object_is_skipped_only_if_no_listing_shows_it(host, unreadable):
    steps = [{"fetch": f"s3://b/{key}", "to": "WORK/a", "optional": True} for key in ("site.conf", "site")]
    listed = outcomes(host, steps)[0]
    assert "AccessDenied" in listed
    assert "as a listing shows" in listed
    assert host.steps()["case-1"]["state"] == "skipped"


def test_the_least_policy_can_tell_such_an_object_from_an_absent_one(host, aws):
    aws.s3.put("b", "site.conf", b"x")
    config = {"steps": [{"fetch": "s3://b/site.conf", "to": "WORK/a", "optional": True}]}
    aws.policy = json.loads(host.agent("policy", host.config(config)).stdout)
    aws.policy["Statement"].append({"Effect": "Deny", "Action": "s3:GetObject", "Resource": "*"})
    assert "as a listing shows" in host.fail(config)["hint"]


def test_the_fingerprint_does_not_call_such_an_object_absent(host, aws, unreadable):
    config = host.config({"steps": [{"fetch": "s3://b/site.conf", "to": "/a", "optional": True}]})
    result = host.agent("fingerprint", config, env={"AWS_REGION": aws.instance.region})
    assert result.code == 1
    assert result.stdout == ""
    assert "AccessDenied" in result.stderr


@pytest.mark.parametrize("wanted", [None, "AES256", "aws:kms"])
def test_evidence_names_the_encryption_that_the_bucket_demands(host, aws, wanted):
    aws.s3.create("logs")
    aws.s3.demanded_encryption["logs"] = wanted
    host.fail({"evidence": "s3://logs/", "steps": [{"run": "exit 3"}]})
    until(lambda: host.published_signals()["evidence"] == "delivered")
    assert f"{aws.instance.id}/status.json" in aws.s3.keys("logs")


def test_an_explicit_deny_is_not_blamed_on_the_role(host, aws):
    aws.s3.create("logs")
    aws.s3.demanded_encryption["logs"] = "nothing will do"
    host.start({"evidence": "s3://logs/", "steps": [{"run": "exit 3"}]})
    until(lambda: "a policy denies this outright" in host.read_log())
    assert "the role needs" not in host.read_log()
