"""cfn-signal, cfn-get-metadata and cfn-hup, as scripts call them, and the links that they call them by."""

import base64
import json
import os
import signal
import socket

import pytest
from harness import until

from agent.cfn.stack import Access, Stack
from agent.deadline import Deadline
from agent.tools.simulator import Fault

RESOURCE = ["--stack", "web", "--resource", "Group"]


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


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["cfn-signal", "-v", *RESOURCE], 2),
        (["cfn-signal", "-s", "True", *RESOURCE], 2),
        (["cfn-signal", "--resource", "Group"], 1),
        (["cfn-signal", "https://handle.test/", *RESOURCE], 1),
        (["cfn-signal", "not a URL", "--id", "x"], 1),
        (["cfn-init", "--stack", "web", "-resource", "Group"], 1),
        (["cfn-get-metadata", "-s", "web"], 1),
        (["cfn-hup"], 1),
    ],
)
def test_exit_codes_of_bad_calls(host, fleet, arguments, code):
    result = host.agent(*arguments)

    assert (result.code, result.stdout, fleet.calls) == (code, "", [])
    assert result.stderr.startswith("error: ")


def test_a_failure_that_is_delivered_exits_0_and_a_refusal_exits_1(host, fleet):
    fleet.inject(Fault("lose_reply", "cloudformation", times=1))
    assert host.agent("cfn-signal", "--exit=-1", "-r", "dropped", *RESOURCE) == (0, "", "")
    assert fleet.stack.signals == ["FAILURE"]

    fleet.stack.status = "CREATE_COMPLETE"
    late = host.agent("cfn-signal", *RESOURCE)
    assert late.code == 1
    assert "cannot be signaled" in late.stderr


def test_wait_handles(host, aws):
    encoded = base64.b64encode(aws.wait_handle().encode()).decode()

    failed = host.agent("cfn-signal", encoded, "-e", "0", "-s", "false", "--id", "one", "-d", "-data")
    assert [call.service for call in aws.calls] == ["wait_handle"]
    off_ec2 = host.agent("cfn-signal", "-r", "done", aws.wait_handle(), env={"AWS_EC2_METADATA_DISABLED": "true"})
    expired = host.agent("cfn-signal", aws.wait_handle(expired=True))

    assert failed == (0, "CloudFormation signaled successfully with FAILURE.\n", "")
    assert (off_ec2.code, expired.code) == (0, 1)
    assert aws.wait_handle_signals == [
        {"Status": "FAILURE", "Reason": "Configuration failed.", "Data": "-data", "UniqueId": "one"},
        {"Status": "SUCCESS", "Reason": "done", "Data": "", "UniqueId": socket.getfqdn()},
    ]
    assert not [log for log in (host.root / "var/log").iterdir() if "X-Amz" in log.read_text()]


def test_get_metadata_and_each_kind_of_credentials(host, aws):
    data = {"a": {"b.c": "text", "empty": "", "list": [{"x": "1"}]}}
    aws.add_stack(metadata={"Group": data})
    keys, file = aws.user_credentials, host.work / "keys"
    file.write_text(f"AWSAccessKeyId={keys['AWS_ACCESS_KEY_ID']}\nAWSSecretKey={keys['AWS_SECRET_ACCESS_KEY']}\n")
    static = ["--access-key", keys["AWS_ACCESS_KEY_ID"], "--secret-key", keys["AWS_SECRET_ACCESS_KEY"]]
    region = ["--region", aws.instance.region]

    def get(*flags, **options):
        aws.calls.clear()
        result = host.agent("cfn-get-metadata", *RESOURCE, *flags, **options)
        return result.code, result.stdout, [call.auth for call in aws.calls if call.service == "cloudformation"]

    elsewhere = {"AWS_ENDPOINT_URL": "http://127.0.0.1:9"}
    assert get("ignored", "-u", aws.url, env=elsewhere) == (0, json.dumps(data, indent=4) + "\n", ["identity"])
    assert get("-k", "a.empty", "--role", aws.instance.role, *static, *region) == (0, "\n", ["role"])
    assert get("-k", "a.list.0", *static, *region) == (1, "", ["user"])
    file.chmod(0o640)
    assert get("-f", file) == (1, "", [])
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


def test_hup_runs_each_hook_once_for_each_change(host, aws, hooks):
    stack = aws.add_stack()

    def poll(status, **metadata):
        stack.status, stack.metadata["Group"] = status, metadata
        (host.work / "order").write_text("")
        assert host.agent("cfn-hup", "--no-daemon") == (0, "", "")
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
