"""What a boot takes from the limits that a whole account shares. Long waits are in simulation/test_throttling.py."""

import datetime

import pytest
from simulation import cloud
from simulation.life import Life
from simulation.setup import Step
from simulation.world import EPOCH

from agent.tools.simulator import Fault, Hook

UNTIL_HOOKS_OPEN = Step("short", 15)


def calls_to(aws, service):
    return sorted(call.action for call in aws.calls if call.service == service)


@pytest.fixture
def operations(monkeypatch):
    """This list collects what a life in the model asks of Auto Scaling."""
    asked = []
    real_call = cloud.ModelAws.call

    def note(self, service, operation, *arguments, **request):
        if service == "autoscaling":
            asked.append(operation)
        return real_call(self, service, operation, *arguments, **request)

    monkeypatch.setattr(cloud.ModelAws, "call", note)
    return asked


@pytest.mark.parametrize("may_describe", [True, False], ids=["today's policy", "an earlier policy"])
def test_a_short_boot_of_a_young_instance_makes_three_calls(host, aws, may_describe):
    aws.add_stack()
    if not may_describe:
        aws.inject(Fault("deny", "autoscaling", "DescribeAutoScalingGroups"))
    aws.add_group(hooks=[Hook("bootstrap-launch", heartbeat_timeout=300)])
    aws.instance.pending_time = datetime.datetime.now(datetime.timezone.utc) - datetime.timedelta(seconds=30)
    # The step lasts until the agent has asked for the group's description.
    command = f"until grep -qs settings {host.runtime}/launch/found.json; do sleep 0.05; done"

    host.succeed({"steps": [{"run": command}]})

    assert calls_to(aws, "autoscaling") == [
        "CompleteLifecycleAction",
        "DescribeAutoScalingGroups",
        "DescribeLifecycleHooks",
    ]
    assert aws.stack.signals == ["SUCCESS"]


@pytest.mark.parametrize(("age", "heartbeats"), [(30, 0), (160, 1), (-600, 1)], ids=["young", "old", "wrong clock"])
def test_a_short_boot_sends_a_heartbeat_only_if_the_hook_may_need_one(monkeypatch, operations, age, heartbeats):
    identity = cloud.Identity(pending_time=EPOCH - age)
    monkeypatch.setattr(cloud, "Identity", lambda _: identity)

    Life(0, steps=[UNTIL_HOOKS_OPEN], hook_timeout=300)

    needed = ["complete_lifecycle_action", "describe_auto_scaling_groups", "describe_lifecycle_hooks"]
    assert sorted(operations) == needed + ["record_lifecycle_action_heartbeat"] * heartbeats


@pytest.mark.parametrize("seconds", [0.1, 15])
def test_a_group_with_no_hook_is_asked_once(operations, seconds):
    Life(0, steps=[Step("one", seconds)], hooks=[], has_stack=False)

    assert operations == ["describe_lifecycle_hooks"]


def test_a_throttled_batch_of_parameters_is_never_split(host, aws):
    for name in "abc":
        aws.parameters.put(f"/{name}", name)
    aws.inject(Fault("throttle", "ssm"))
    step = {"file": "WORK/out", "content": "{{ ssm('/a') }}{{ ssm('/b') }}{{ ssm('/c') }}", "timeout": "20s"}

    host.fail({"steps": [step]})

    assert set(calls_to(aws, "ssm")) == {"GetParameters"}
