"""How the stack is found, and where its signal goes."""

import os

import pytest

from agent.aws.connection import Aws
from agent.deadline import Deadline

GOOD = "steps: []"
NAMING_FLAGS = ["--stack", "web", "--resource", "Group"]


@pytest.mark.parametrize(
    ("has_imds_tags", "flags"),
    [
        pytest.param(True, [], id="named by tags"),
        pytest.param(False, NAMING_FLAGS, id="named by flags"),
    ],
)
def test_the_stack_is_told_with_no_iam_role(host, aws, has_imds_tags, flags):
    aws.add_stack()
    aws.instance.role = None
    aws.instance.tags_in_imds = has_imds_tags

    host.succeed(GOOD, *flags)

    assert aws.stack.signals == ["SUCCESS"]


def test_the_role_signs_where_the_identity_is_refused(host, fleet):
    fleet.stack.identity_auth = False

    host.succeed(GOOD)

    assert fleet.stack.signals == ["SUCCESS"]


@pytest.mark.parametrize(
    ("region", "variable", "expected"),
    [
        ("eu-west-1", "", "cloudformation.eu-west-1.amazonaws.com"),
        ("cn-north-1", "", "cloudformation.cn-north-1.amazonaws.com.cn"),
        ("us-east-1", "AWS_USE_FIPS_ENDPOINT", "cloudformation-fips.us-east-1.amazonaws.com"),
        ("us-gov-west-1", "AWS_USE_FIPS_ENDPOINT", "cloudformation.us-gov-west-1.amazonaws.com"),
        ("us-east-1", "AWS_USE_DUALSTACK_ENDPOINT", "cloudformation.us-east-1.api.aws"),
    ],
)
def test_the_address_that_a_signal_would_go_to(monkeypatch, region, variable, expected):
    """The address is checked only as a value: nothing is sent."""
    for name in list(os.environ):
        if name.startswith("AWS_"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    if variable:
        monkeypatch.setenv(variable, "true")

    address = Aws(None).endpoint("cloudformation", Deadline(), region)

    assert address == f"https://{expected}"


@pytest.fixture
def run_that_cannot_read_tags(host, aws):
    aws.add_stack()
    aws.instance.role = None
    aws.instance.tags_in_imds = False
    return host.run(GOOD)


def test_a_stack_that_cannot_be_looked_up_is_unknown_and_the_fixes_are_shown(host, run_that_cannot_read_tags):
    assert run_that_cannot_read_tags.code == 0
    assert host.published_signals()["cloudformation"] == "unknown"

    status = host.agent("status")
    for fix in ("ec2:DescribeTags", "InstanceMetadataTags", "--stack and --resource"):
        assert fix in run_that_cannot_read_tags.stdout
        assert fix in status.stdout


def test_a_second_run_can_name_a_stack_that_could_not_be_looked_up(host, aws, run_that_cannot_read_tags):
    host.succeed(GOOD, *NAMING_FLAGS)

    assert aws.stack.signals == ["SUCCESS"]
