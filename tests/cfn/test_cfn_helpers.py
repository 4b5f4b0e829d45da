"""cfn-signal and cfn-get-metadata as scripts call them, and the links that they call the helpers by."""

import base64
import json
import os
import socket

import pytest

from agent.cfn.stack import Access, Stack
from agent.config.settings import WAIT_HANDLE
from agent.deadline import Deadline
from agent.errors import AgentError
from agent.tools.simulator import Fault

RESOURCE = ["--stack", "web", "--resource", "Group"]
METADATA = {"a": {"b.c": "text", "empty": "", "list": [{"x": "1"}]}}


def test_install_makes_no_links_unasked(host):
    host.agent("install")

    assert not (host.root / "usr/local/bin").exists()


def test_install_leaves_a_real_file(host):
    theirs = host.root / "opt/aws/bin/cfn-hup"
    theirs.parent.mkdir(parents=True)
    theirs.write_text("theirs")

    result = host.agent("install", "--cfn-helpers")

    assert result.code == 0
    assert theirs.read_text() == "theirs"
    assert f"{theirs} is a real file" in result.stderr


def test_install_makes_links_that_work(host, fleet):
    legacy = host.root / "opt/aws/bin"
    local = host.root / "usr/local/bin"
    legacy.mkdir(parents=True)
    (legacy / "cfn-signal").symlink_to("../apitools/cfn-signal")

    assert host.agent("install", "--cfn-helpers").code == 0

    assert sorted(os.listdir(local)) == ["cfn-get-metadata", "cfn-hup", "cfn-init", "cfn-signal"]
    assert host.agent("--help", program=[local / "cfn-init"]).stdout.startswith("Usage: cfn-init")
    assert host.agent("-e", "0", *RESOURCE, "", program=[legacy / "cfn-signal"]) == (0, "", "")
    assert fleet.stack.senders == {("Group", fleet.instance.id)}
    assert fleet.stack.signals == ["SUCCESS"]


@pytest.mark.parametrize(("arguments", "code"), [(["cfn-signal", "-v", *RESOURCE], 2), (["cfn-hup"], 1)])
def test_bad_usage_exits_2_and_any_other_error_1(host, fleet, arguments, code):
    result = host.agent(*arguments)

    assert result.code == code
    assert result.stdout == ""
    assert fleet.calls == []
    assert result.stderr.startswith("error: ")


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["cfn-signal", "-s", "True", *RESOURCE], "bad_usage"),
        (["cfn-signal", "--resource", "Group"], "bad_flags"),
        (["cfn-signal", "https://handle.test/", *RESOURCE], "bad_flags"),
        (["cfn-signal", "not a URL", "--id", "x"], "bad_flags"),
        (["cfn-init", "--stack", "web", "-resource", "Group"], "bad_flags"),
        (["cfn-get-metadata", "-s", "web"], "bad_flags"),
    ],
)
def test_which_bad_calls_are_bad_usage(call, fleet, arguments, code):
    error, stdout = call(*arguments)

    assert error.code == code
    assert stdout == ""
    assert fleet.calls == []


def test_a_failure_that_is_delivered_is_no_error_even_if_the_reply_is_lost(call, fleet):
    fleet.inject(Fault("lose_reply", "cloudformation", times=1))

    assert call("cfn-signal", "--exit=-1", "-r", "dropped", *RESOURCE) == (0, "")
    assert fleet.stack.signals == ["FAILURE"]


def test_a_signal_that_the_stack_refuses_is_an_error(call, fleet):
    fleet.stack.status = "CREATE_COMPLETE"

    error, _ = call("cfn-signal", *RESOURCE)

    assert "cannot be signaled" in error.message


def assert_no_log_holds_a_signature(host):
    for log in (host.root / "var/log").iterdir():
        assert "X-Amz" not in log.read_text(), log


def test_a_wait_handle_in_base64_is_signalled_with_no_other_call(host, aws):
    encoded = base64.b64encode(aws.wait_handle().encode()).decode()

    result = host.agent("cfn-signal", encoded, "-e", "0", "-s", "false", "--id", "one", "-d", "-data")

    assert result == (0, "CloudFormation signaled successfully with FAILURE.\n", "")
    assert [request.service for request in aws.calls] == ["wait_handle"]
    assert aws.wait_handle_signals == [
        {"Status": "FAILURE", "Reason": "Configuration failed.", "Data": "-data", "UniqueId": "one"}
    ]
    assert_no_log_holds_a_signature(host)


def test_off_ec2_a_wait_handle_is_signalled_under_the_hosts_name(host, aws, call):
    code, _ = call("cfn-signal", "-r", "done", aws.wait_handle() + "\n", env={"AWS_EC2_METADATA_DISABLED": "true"})

    assert code == 0
    assert aws.wait_handle_signals == [
        {"Status": "SUCCESS", "Reason": "done", "Data": "", "UniqueId": socket.getfqdn()}
    ]
    assert_no_log_holds_a_signature(host)


def test_an_expired_wait_handle_is_an_error(host, aws, call):
    error, _ = call("cfn-signal", aws.wait_handle(expired=True))

    assert error.code == "aws_error"
    assert aws.wait_handle_signals == []
    assert_no_log_holds_a_signature(host)


def test_line_ends_around_a_wait_handle_or_in_its_base64_are_dropped():
    url = "https://handle.test/" + "x" * 100
    for text in (f" {url}\r\n", base64.encodebytes(f"{url}\n".encode()).decode()):
        assert WAIT_HANDLE.convert(text) == url


def test_two_wait_handles_on_two_lines_are_refused():
    url = "https://handle.test/x"
    with pytest.raises(ValueError, match="one line"):
        WAIT_HANDLE.convert(f"{url}\n{url}")


@pytest.fixture
def stack(aws):
    return aws.add_stack(metadata={"Group": METADATA})


@pytest.fixture
def key_flags(aws):
    keys = aws.user_credentials
    return ["--access-key", keys["AWS_ACCESS_KEY_ID"], "--secret-key", keys["AWS_SECRET_ACCESS_KEY"]]


@pytest.fixture
def credential_file(host, aws):
    keys = aws.user_credentials
    path = host.work / "keys"
    path.write_text(f"AWSAccessKeyId={keys['AWS_ACCESS_KEY_ID']}\nAWSSecretKey={keys['AWS_SECRET_ACCESS_KEY']}\n")
    path.chmod(0o600)
    return path


@pytest.fixture
def get_metadata(aws, stack, call):
    return lambda *flags: call("cfn-get-metadata", *RESOURCE, "--region", aws.instance.region, *flags)


def signers(aws):
    return [request.auth for request in aws.calls if request.service == "cloudformation"]


def test_get_metadata_prints_all_of_it_from_the_given_url_with_no_credentials(host, aws, stack):
    closed_port = {"AWS_ENDPOINT_URL": "http://127.0.0.1:9"}

    result = host.agent("cfn-get-metadata", *RESOURCE, "ignored", "-u", aws.url, env=closed_port)

    assert result.code == 0
    assert result.stdout == json.dumps(METADATA, indent=4) + "\n"
    assert signers(aws) == ["identity"]


def test_a_role_wins_over_keys(aws, get_metadata, key_flags):
    assert get_metadata("-k", "a.empty", "--role", aws.instance.role, *key_flags) == (0, "\n")
    assert signers(aws) == ["role"]


def test_a_credential_file_wins_over_a_role(aws, get_metadata, credential_file):
    assert get_metadata("-k", r"a.b\.c", "-f", credential_file, "--role", "unused") == (0, "text\n")
    assert signers(aws) == ["user"]


def test_a_credential_file_that_others_can_read_is_refused(aws, get_metadata, credential_file):
    credential_file.chmod(0o640)

    error, stdout = get_metadata("-f", credential_file)

    assert isinstance(error, AgentError)
    assert stdout == ""
    assert signers(aws) == []


def test_a_key_does_not_descend_into_a_list(aws, get_metadata, key_flags):
    error, stdout = get_metadata("-k", "a.list.0", *key_flags)

    assert isinstance(error, AgentError)
    assert stdout == ""
    assert signers(aws) == ["user"]


@pytest.mark.parametrize(
    ("stack", "access", "region"),
    [
        ("web", Access("role"), "us-east-1"),
        ("arn:aws-cn:cloudformation:cn-north-1:1:stack/web/1", Access("role"), "cn-north-1"),
        ("web", Access(region="sa-east-1"), "sa-east-1"),
        ("web", Access(), "eu-west-3"),
    ],
)
def test_the_default_region_is_us_east_1_only_where_that_can_be_right(aws, monkeypatch, stack, access, region):
    aws.instance.region = "eu-west-3"
    for name, value in {**aws.environment(), "AWS_REGION": "ca-central-1"}.items():
        monkeypatch.setenv(name, value)

    assert Stack(stack, access).region(Deadline(30)) == region
