"""A drain behind a load balancer: it waits its turn, and at a Spot notice it takes the instance out first."""

import json

import pytest
from harness import until
from lifecycle.phases import DRAIN_HOOK, DRAINED, HOOKS, LAUNCHED, wait_for_results, wait_until_settled

from agent.tools.simulator import Fault

DRAIN = "on_terminate: [{run: touch $WORK/drained}]"


def join_balancer(aws, kind="application"):
    aws.add_group(hooks=HOOKS)
    aws.group.add_peer()
    return aws.add_balancer(kind=kind, first_state="healthy")


def calls_of(aws, action):
    return [call for call in aws.calls if call.action == action]


def test_a_scale_in_drains_only_once_the_balancer_has_let_go(host, aws):
    balancer = join_balancer(aws)
    host.succeed(DRAIN)

    aws.group.scale_in()
    host.nudge_watcher()
    until(lambda: calls_of(aws, "DescribeTargetGroupAttributes"))

    assert host.agent("status", "--wait").code == 1
    assert "on_terminate" not in host.status()["phases"]

    balancer.finish_draining(aws.instance.id)
    assert wait_for_results(host, aws, 2) == [LAUNCHED, DRAINED]
    assert (host.work / "drained").exists()


@pytest.mark.parametrize(
    ("kind", "question"), [("application", "DescribeTargetHealth"), ("classic", "DescribeInstanceHealth")]
)
def test_at_a_spot_notice_the_instance_leaves_its_balancer_before_the_steps(host, aws, kind, question):
    balancer = join_balancer(aws, kind)
    aws.policy = json.loads(host.agent("policy", host.config(DRAIN), "--spot-balancer", balancer.name).stdout)
    host.succeed(DRAIN)

    aws.instance.spot_notice()
    host.nudge_watcher()
    until(lambda: len(calls_of(aws, question)) > 1)

    assert balancer.targets[aws.instance.id].state == "draining"
    assert not (host.work / "drained").exists()

    balancer.finish_draining(aws.instance.id)
    host.wait_for_file("drained")


def test_a_spot_instance_leaves_its_balancer_though_it_has_no_hook_and_nothing_to_drain(host, aws):
    aws.instance.metadata["instance-life-cycle"] = "spot"
    aws.add_group()
    aws.group.add_peer()
    balancer = aws.add_balancer(first_state="healthy")
    host.succeed("steps: []")

    aws.instance.spot_notice()
    host.nudge_watcher()

    until(lambda: balancer.targets[aws.instance.id].state == "draining")


def test_a_role_that_may_not_leave_the_balancer_still_drains_and_names_the_action(host, aws):
    join_balancer(aws)
    aws.inject(Fault("deny", "elasticloadbalancing", "DeregisterTargets"))
    host.succeed(DRAIN)

    aws.instance.spot_notice()
    host.nudge_watcher()
    drain = wait_until_settled(host, "on_terminate")

    assert drain["state"] == "succeeded"
    assert "elasticloadbalancing:DeregisterTargets" in drain["warnings"][0]


def test_a_failed_drain_has_the_instance_retained(host, aws):
    aws.add_group(hooks=HOOKS)
    aws.group.fleet.retains_abandoned = True
    host.succeed("on_terminate: [{run: exit 1}]")

    aws.group.scale_in()

    assert wait_for_results(host, aws, 2) == [LAUNCHED, (DRAIN_HOOK.name, "ABANDON")]
    assert aws.group.state == "Terminating:Retained"


def test_doctor_says_how_long_a_drain_waits(host, aws):
    join_balancer(aws)

    assert "on_terminate waits while target group web drains" in host.agent("doctor", host.config(DRAIN)).stdout
