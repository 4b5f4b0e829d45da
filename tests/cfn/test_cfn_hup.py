"""cfn-hup runs the action of each hook whose value in the stack has changed."""

import os
import signal

import pytest
from harness import until

from agent.cfn.hooks import read_settings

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
        stack.status = status
        stack.metadata["Group"] = metadata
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
    assert settings.minutes == 5
    assert settings.umask == 0o027
    assert settings.verbose is True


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
