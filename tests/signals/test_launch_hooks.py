"""Which launch hooks are ours, and how they are kept open."""

import pytest
from harness import until

from agent.signals import discovery
from agent.tools.simulator import Fault, Hook

HOOK_NAMES = ["My-BootStrap", "web-Launch-X1", "CodeDeploy-managed-bootstrap"]


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        ((), ["My-BootStrap"]),
        (("*-Launch-*", "Code*"), ["web-Launch-X1"]),
    ],
)
def test_which_hooks_are_ours(patterns, expected):
    hooks = [discovery.Hook(name, launch=True) for name in HOOK_NAMES]

    ours = [hook.name for hook in hooks if discovery.claims(hook, patterns)]

    assert ours == expected


@pytest.fixture
def run_among_three_hooks(host, aws):
    aws.add_group(hooks=[Hook(name, default_result="CONTINUE") for name in HOOK_NAMES])
    return host.run("signals: {lifecycle: {hook: ['*-Launch-*', 'Code*']}}\nsteps: []")


def test_only_our_own_hooks_are_answered(aws, run_among_three_hooks):
    assert aws.group.results == [("web-Launch-X1", "CONTINUE")]


def test_an_unsafe_or_unclaimed_hook_draws_a_warning_unless_it_is_codedeploys(run_among_three_hooks):
    output = run_among_three_hooks.stdout

    assert "hook web-Launch-X1 has DefaultResult CONTINUE" in output
    assert "hook My-BootStrap is left to its owner" in output
    assert "CodeDeploy-managed" not in output


def test_heartbeats_get_through_throttling(host, aws):
    aws.add_group(hooks=[Hook("bootstrap-launch", heartbeat_timeout=45)])
    aws.inject(Fault("throttle", "autoscaling", "RecordLifecycleActionHeartbeat", times=2))

    runner = host.start("steps: [{wait: WORK/go}]")
    until(lambda: len(aws.group.heartbeats) >= 2)
    (host.work / "go").touch()

    assert runner.wait() == 0
    assert aws.group.results == [("bootstrap-launch", "CONTINUE")]
