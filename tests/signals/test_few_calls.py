"""What a boot takes from the limits that a whole account shares. Long waits are in simulation/test_throttling.py."""

import datetime

import pytest

from agent.tools.simulator import Fault, Hook

ONE_STEP = "steps: [{run: 'true'}]"


def calls_to(aws, service):
    return sorted(call.action for call in aws.calls if call.service == service)


@pytest.mark.parametrize(("age", "heartbeats"), [(30, 0), (160, 1), (-600, 1)], ids=["young", "old", "wrong clock"])
def test_a_short_boot_sends_a_heartbeat_only_if_the_hook_may_need_one(host, aws, age, heartbeats):
    aws.add_group(hooks=[Hook("bootstrap-launch", heartbeat_timeout=300)])
    aws.instance.pending_time = datetime.datetime.now(datetime.timezone.utc) - datetime.timedelta(seconds=age)
    asked = f"until grep -qs calls_again {host.runtime}/launch/found.json; do sleep 0.05; done"
    host.succeed({"steps": [{"run": asked}]})
    needed = ["CompleteLifecycleAction", "DescribeLifecycleHooks", "DescribeWarmPool"]
    assert calls_to(aws, "autoscaling") == needed + ["RecordLifecycleActionHeartbeat"] * heartbeats


def test_a_group_with_no_hook_is_asked_once(host, aws):
    aws.add_group(hooks=[])
    host.succeed(ONE_STEP)
    assert calls_to(aws, "autoscaling") == ["DescribeLifecycleHooks"]


def test_a_throttled_batch_of_parameters_is_never_split(host, aws):
    for name in "abc":
        aws.parameters.put(f"/{name}", name)
    aws.inject(Fault("throttle", "ssm"))
    step = {"file": "WORK/out", "content": "{{ ssm('/a') }}{{ ssm('/b') }}{{ ssm('/c') }}", "timeout": "3s"}
    host.fail({"steps": [step]})
    assert set(calls_to(aws, "ssm")) == {"GetParameters"}
