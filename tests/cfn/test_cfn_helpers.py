"""cfn-signal, cfn-get-metadata and cfn-hup, as scripts call them, and the links that they call them by."""

import base64
import json
import logging
import os
import signal
import socket
from unittest import mock

import pytest
from harness import until

from agent import logs
from agent.cfn.hooks import read_settings
from agent.cfn.stack import Access, Stack
from agent.cli import cfn, cfn_hup
from agent.config.settings import WAIT_HANDLE
from agent.deadline import Deadline
from agent.errors import AgentError
from agent.tools.simulator import Fault

RESOURCE = ["--stack", "web", "--resource", "Group"]


@pytest.fixture
def call(host, monkeypatch, capfd):
    """Calls a helper in this process, which saves a second. Returns its exit code or its error, and its stdout."""
    wire, umask, on_term = (
        logging.getLogger("urllib3.connectionpool"),
        os.umask(0o022),
        signal.getsignal(signal.SIGTERM),
    )
    for owner, name in [(logs.console, "silent"), (logs._outputs, "copy"), (wire, "handlers")]:
        monkeypatch.setattr(owner, name, getattr(owner, name))  # so that it is put back

    def call(name, *arguments, env=None):
        function = getattr(cfn_hup if name == "cfn-hup" else cfn, name.replace("-", "_"))
        with mock.patch.dict(os.environ, {**host.env, "TEST_HOST": "", **(env or {})}, clear=True):
            try:
                outcome = function([*map(str, arguments)])
            except AgentError as error:
                outcome = error
        return outcome, capfd.readouterr().out

    yield call
    wire.setLevel(logging.NOTSET)
    signal.signal(signal.SIGTERM, on_term)
    os.umask(umask)


def test_install_makes_links_that_work_and_leaves_a_real_file(host, fleet):
    legacy, local = host.root / "opt/aws/bin", host.root / "usr/local/bin"
    legacy.mkdir(parents=True)
    (legacy / "cfn-hup").write_text("theirs")
    (legacy / "cfn-signal").symlink_to("../apitools/cfn-signal")
    host.agent("install")
    assert not local.exists()

    result = host.agent("install", "--cfn-helpers")

    assert (result.code, (legacy / "cfn-hup").read_text()) == (0, "theirs")
    assert f"{legacy}/cfn-hup is a real file" in result.stderr
    assert sorted(os.listdir(local)) == ["cfn-get-metadata", "cfn-hup", "cfn-init", "cfn-signal"]
    assert host.agent("--help", program=[local / "cfn-init"]).stdout.startswith("Usage: cfn-init")
    # With no --region, too: the instance is not in us-east-1.
    assert host.agent("-e", "0", *RESOURCE, "", program=[legacy / "cfn-signal"]) == (0, "", "")
    assert fleet.stack.senders == {("Group", fleet.instance.id)}
    assert fleet.stack.signals == ["SUCCESS"]


@pytest.mark.parametrize(("arguments", "code"), [(["cfn-signal", "-v", *RESOURCE], 2), (["cfn-hup"], 1)])
def test_bad_usage_exits_2_and_any_other_error_1(host, fleet, arguments, code):
    result = host.agent(*arguments)

    assert (result.code, result.stdout, fleet.calls) == (code, "", [])
    assert result.stderr.startswith("error: ")


def test_which_bad_calls_are_bad_usage(call, fleet):
    for *arguments, code in [
        ["cfn-signal", "-s", "True", *RESOURCE, "bad_usage"],
        ["cfn-signal", "--resource", "Group", "bad_flags"],
        ["cfn-signal", "https://handle.test/", *RESOURCE, "bad_flags"],
        ["cfn-signal", "not a URL", "--id", "x", "bad_flags"],
        ["cfn-init", "--stack", "web", "-resource", "Group", "bad_flags"],
        ["cfn-get-metadata", "-s", "web", "bad_flags"],
    ]:
        error, stdout = call(*arguments)
        assert (error.code, stdout, fleet.calls) == (code, "", []), arguments


def test_a_failure_that_is_delivered_is_no_error_and_a_refusal_is(call, fleet):
    fleet.inject(Fault("lose_reply", "cloudformation", times=1))
    assert call("cfn-signal", "--exit=-1", "-r", "dropped", *RESOURCE) == (0, "")
    assert fleet.stack.signals == ["FAILURE"]

    fleet.stack.status = "CREATE_COMPLETE"
    assert "cannot be signaled" in call("cfn-signal", *RESOURCE)[0].message


def test_wait_handles(host, aws, call):
    encoded = base64.b64encode(aws.wait_handle().encode()).decode()

    failed = host.agent("cfn-signal", encoded, "-e", "0", "-s", "false", "--id", "one", "-d", "-data")
    assert [made.service for made in aws.calls] == ["wait_handle"]
    off_ec2, _ = call("cfn-signal", "-r", "done", aws.wait_handle() + "\n", env={"AWS_EC2_METADATA_DISABLED": "true"})
    expired, _ = call("cfn-signal", aws.wait_handle(expired=True))

    assert failed == (0, "CloudFormation signaled successfully with FAILURE.\n", "")
    assert (off_ec2, expired.code) == (0, "aws_error")
    assert aws.wait_handle_signals == [
        {"Status": "FAILURE", "Reason": "Configuration failed.", "Data": "-data", "UniqueId": "one"},
        {"Status": "SUCCESS", "Reason": "done", "Data": "", "UniqueId": socket.getfqdn()},
    ]
    assert not [log for log in (host.root / "var/log").iterdir() if "X-Amz" in log.read_text()]


def test_line_ends_around_a_wait_handle_or_in_its_base64_are_dropped():
    url = "https://handle.test/" + "x" * 100
    for text in (f" {url}\r\n", base64.encodebytes(f"{url}\n".encode()).decode()):
        assert WAIT_HANDLE.convert(text) == url
    with pytest.raises(ValueError, match="one line"):
        WAIT_HANDLE.convert(f"{url}\n{url}")


def test_get_metadata_and_each_kind_of_credentials(host, aws, call):
    data = {"a": {"b.c": "text", "empty": "", "list": [{"x": "1"}]}}
    aws.add_stack(metadata={"Group": data})
    keys, file = aws.user_credentials, host.work / "keys"
    file.write_text(f"AWSAccessKeyId={keys['AWS_ACCESS_KEY_ID']}\nAWSSecretKey={keys['AWS_SECRET_ACCESS_KEY']}\n")
    static = ["--access-key", keys["AWS_ACCESS_KEY_ID"], "--secret-key", keys["AWS_SECRET_ACCESS_KEY"]]
    region = ["--region", aws.instance.region]

    def signers():
        found = [made.auth for made in aws.calls if made.service == "cloudformation"]
        aws.calls.clear()
        return found

    def get(*flags):
        outcome, stdout = call("cfn-get-metadata", *RESOURCE, *flags)
        return "error" if isinstance(outcome, AgentError) else outcome, stdout, signers()

    elsewhere = {"AWS_ENDPOINT_URL": "http://127.0.0.1:9"}
    whole = host.agent("cfn-get-metadata", *RESOURCE, "ignored", "-u", aws.url, env=elsewhere)
    assert (whole.code, whole.stdout, signers()) == (0, json.dumps(data, indent=4) + "\n", ["identity"])
    assert get("-k", "a.empty", "--role", aws.instance.role, *static, *region) == (0, "\n", ["role"])
    assert get("-k", "a.list.0", *static, *region) == ("error", "", ["user"])
    file.chmod(0o640)
    assert get("-f", file) == ("error", "", [])
    file.chmod(0o600)
    assert get("-k", r"a.b\.c", "-f", file, "--role", "unused", *region) == (0, "text\n", ["user"])


@pytest.mark.parametrize(
    ("stack", "access", "region"),
    [
        ("web", Access("role"), "us-east-1"),
        ("arn:aws-cn:cloudformation:cn-north-1:1:stack/web/1", Access("role"), "cn-north-1"),
        ("web", Access(region="sa-east-1"), "sa-east-1"),
        ("web", Access(), "the instance's"),
    ],
)
def test_the_default_region_is_us_east_1_only_where_that_can_be_right(aws, monkeypatch, stack, access, region):
    for name, value in {**aws.environment(), "AWS_REGION": "ca-central-1"}.items():
        monkeypatch.setenv(name, value)

    assert Stack(stack, access).region(Deadline(30)) == region.replace("the instance's", aws.instance.region)


HOOKS = """
[update]
triggers=post.update
path=Resources.Group.Metadata.app.version
action=echo "update $CFN_OLD_METADATA $CFN_NEW_METADATA 100%%" >> $WORK/order; test ! -e $WORK/broken

[come-and-go]
triggers=post.add, post.remove
path=Resources.Group.Metadata.extra
action=echo "extra [$CFN_OLD_METADATA] [$CFN_NEW_METADATA] 5%" >> $WORK/order

[id]
triggers=post.add
path=Resources.Group.PhysicalResourceId
action=echo "id $CFN_NEW_PHYSICAL_RESOURCE_ID" >> $WORK/order

[incomplete]
triggers=post.add
"""


@pytest.fixture
def hooks(host):
    directory = host.root / "etc/cfn"
    (directory / "hooks.d").mkdir(parents=True)
    (directory / "cfn-hup.conf").write_text("[main]\nstack=web\ninterval=1\n")
    (directory / "hooks.d/app.conf").write_text(HOOKS)
    (directory / "hooks.d/app.conf.bak").write_text(HOOKS.replace("echo", "echo stale"))
    return directory


def test_hup_runs_each_hook_once_for_each_change(host, aws, hooks, call):
    stack = aws.add_stack()

    def poll(status, **metadata):
        stack.status, stack.metadata["Group"] = status, metadata
        (host.work / "order").write_text("")
        assert call("cfn-hup", "--no-daemon") == (0, "")
        return host.lines("order")

    first = poll("CREATE_COMPLETE", app={"version": "1"}, extra={"a": "b"})
    assert first == ['extra [] [{"a": "b"}] 5%', f"id {aws.instance.id}"]
    assert poll("UPDATE_IN_PROGRESS", app={"version": "2"}) == []
    (host.work / "broken").touch()
    assert poll("UPDATE_COMPLETE", app={"version": "2"}) == ["update 1 2 100%", 'extra [{"a": "b"}] [] 5%']
    (host.work / "broken").unlink()
    assert poll("UPDATE_COMPLETE", app={"version": "2"}) == ["update 1 2 100%"]
    assert poll("UPDATE_COMPLETE", app={"version": "2"}) == []
    assert "will run again at the next poll" in (host.root / "var/log/cfn-hup.log").read_text()


def test_hup_takes_loose_numbers(hooks):
    (hooks / "cfn-hup.conf").write_text("[main]\nstack=web\ninterval=+5\numask=0o27\nverbose=ON\n")
    settings = read_settings(hooks)
    assert (settings.minutes, settings.umask, settings.verbose) == (5, 0o027, True)


def test_hup_detaches_runs_once_at_a_time_and_stops_on_term(host, aws, hooks):
    aws.add_stack(waiting=False)
    pid_file = host.root / "run/cfn-hup.pid"

    assert host.agent("cfn-hup", "-c", hooks) == (0, "", "")
    until(lambda: host.lines("order"))
    assert "running already" in host.agent("cfn-hup").stderr

    assert host.processes("cfn-hup") == [int(pid_file.read_text())]
    os.kill(int(pid_file.read_text()), signal.SIGTERM)
    until(lambda: not host.processes("cfn-hup"))
    assert not pid_file.exists()
