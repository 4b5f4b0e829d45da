"""Behind a load balancer, the stack hears of a launch only once the balancer has answered.

Long waits are in simulation/test_known_registrations.py.
"""

import json
import signal

import pytest
from harness import until

from agent.tools.simulator import Fault, Hook

CONTINUED = [("bootstrap-launch", "CONTINUE")]
PLAIN = {"steps": [{"run": "true"}]}


def add_balancer(aws, **options):
    """Another instance is serving, as in a rolling update."""
    balancer = aws.add_balancer(**options)
    aws.group.add_peer()
    return balancer


def register_of(host):
    return host.published()["phases"].get("register", {})


def await_first_answer(host, words):
    until(lambda: any(words in step["detail"] for step in register_of(host).get("steps", [])))


def await_stack(host, aws):
    """Return what the stack has heard, once the phase has stored that."""
    until(lambda: any(sent["state"] == "delivered" for sent in register_of(host).get("signals", [])))
    return aws.stack.signals


def balancer_calls(aws):
    return [call.action for call in aws.calls if call.service == "elasticloadbalancing"]


@pytest.mark.parametrize(("kind", "word"), [("application", "initial"), ("classic", "OutOfService")])
def test_success_follows_the_balancer_and_run_does_not_wait(host, fleet, kind, word):
    balancer = add_balancer(fleet, kind=kind)

    host.succeed(PLAIN)
    await_first_answer(host, word)
    assert fleet.group.results == CONTINUED
    assert fleet.stack.signals == []
    assert "register running" in host.agent("status").stdout

    balancer.set_health(fleet.instance.id, "healthy")
    assert await_stack(host, fleet) == ["SUCCESS"]
    until(lambda: not host.processes())


def test_every_balancer_must_agree(host, fleet):
    add_balancer(fleet, name="public", first_state="healthy")
    internal = fleet.add_balancer(name="internal", kind="network")

    host.succeed(PLAIN)
    await_first_answer(host, "initial")
    assert fleet.stack.signals == []

    internal.set_health(fleet.instance.id, "healthy")
    assert await_stack(host, fleet) == ["SUCCESS"]


def test_an_unhealthy_instance_fails_the_stack_with_evidence_and_is_not_removed_by_the_agent(host, fleet):
    add_balancer(fleet, first_state="unhealthy")
    fleet.s3.create("logs")

    host.succeed({**PLAIN, "evidence": "s3://logs/"})
    await_first_answer(host, "unhealthy")
    fleet.group.scale_in()  # The group ends it, as one with the ELB health check type does.

    until(lambda: fleet.stack.signals == ["FAILURE"])
    uploaded = json.loads(fleet.s3.get("logs", f"{fleet.instance.id}/register/status.json"))
    assert uploaded["state"] == "succeeded"
    assert "Target.FailedHealthChecks" in uploaded["phases"]["register"]["reason"]["message"]
    assert fleet.group.results == CONTINUED
    assert fleet.group.health == []


def test_the_failure_of_the_instance_that_served_does_not_excuse_a_bad_release(host, fleet):
    balancer = fleet.add_balancer(first_state="unhealthy")
    old_instance = fleet.group.add_peer()
    host.succeed(PLAIN)
    await_first_answer(host, "unhealthy")

    host.cut_power()
    balancer.set_health(old_instance.instance_id, "unhealthy")  # It has had to take all the load.
    balancer.set_health(fleet.instance.id, "unhealthy", "Target.Timeout")
    host.spawn("resume")
    await_first_answer(host, "Target.Timeout")
    assert register_of(host)["steps"][0]["state"] == "running"

    fleet.group.scale_in()
    assert await_stack(host, fleet) == ["FAILURE"]


def test_a_bad_batch_that_outnumbers_the_healthy_targets_fails_the_stack(host, fleet):
    balancer = add_balancer(fleet)
    siblings = [fleet.group.add_peer().instance_id for _ in range(3)]
    for sibling in siblings:
        balancer.set_health(sibling, "initial")
    host.succeed(PLAIN)
    await_first_answer(host, "initial")

    for instance_id in [*siblings, fleet.instance.id]:
        balancer.set_health(instance_id, "unhealthy")
    await_first_answer(host, "unhealthy")
    fleet.group.scale_in()  # The group ends it, which spares the test the wait for the deadline.

    assert await_stack(host, fleet) == ["FAILURE"]
    assert register_of(host)["reason"]["code"] == "target_unhealthy"


def test_a_late_role_is_not_taken_for_one_that_may_not_ask(host, aws):
    aws.add_stack()
    aws.add_group(hooks=[])
    add_balancer(aws)
    role = aws.instance.role
    aws.instance.role = None

    host.spawn("run", host.config({**PLAIN, "signals": {"lifecycle": False}}))
    until(lambda: "no credentials yet" in str(host.published()["signals"]) or aws.stack.signals)
    assert aws.stack.signals == []

    aws.instance.role = role
    await_first_answer(host, "initial")


def test_a_wait_handle_waits_too(host, aws):
    aws.add_group(hooks=[Hook("bootstrap-launch")])
    balancer = add_balancer(aws)

    host.succeed({**PLAIN, "signals": {"wait_handle": aws.wait_handle()}})
    await_first_answer(host, "initial")
    assert aws.wait_handle_signals == []

    balancer.set_health(aws.instance.id, "healthy")
    until(lambda: [sent["Status"] for sent in aws.wait_handle_signals] == ["SUCCESS"])


def test_a_killed_runner_is_replaced(host, fleet):
    balancer = add_balancer(fleet)
    host.succeed(PLAIN)
    await_first_answer(host, "initial")

    host.signal(host.processes("_run", "register"), signal.SIGKILL)
    balancer.set_health(fleet.instance.id, "healthy")

    assert await_stack(host, fleet) == ["SUCCESS"]


def test_the_next_boot_goes_on_waiting(host, fleet):
    balancer = add_balancer(fleet)
    host.succeed(PLAIN)
    await_first_answer(host, "initial")

    host.cut_power()
    balancer.set_health(fleet.instance.id, "healthy")
    host.spawn("resume")

    assert await_stack(host, fleet) == ["SUCCESS"]


def test_leaving_a_warm_pool_waits_for_the_balancer(host, aws):
    aws.add_stack()
    aws.add_group(hooks=[Hook("bootstrap-launch")], warm_pool="Running")
    balancer = add_balancer(aws)
    host.succeed(PLAIN)
    assert register_of(host) == {}

    aws.group.leave_warm_pool()
    host.nudge_watcher()
    await_first_answer(host, "initial")
    assert aws.stack.signals == []

    balancer.set_health(aws.instance.id, "healthy")
    assert await_stack(host, aws) == ["SUCCESS"]


@pytest.mark.parametrize(
    "others",
    [[], ["unhealthy", "unhealthy"], ["healthy", "unhealthy", "unhealthy"]],
    ids=["a new stack", "an outage", "standby nodes"],
)
def test_an_unhealthy_instance_succeeds_with_a_warning_if_most_targets_were_not_healthy(host, fleet, others):
    balancer = fleet.add_balancer(first_state="unhealthy")
    for health in others:
        balancer.set_health(fleet.group.add_peer().instance_id, health)

    host.succeed(PLAIN)

    assert await_stack(host, fleet) == ["SUCCESS"]
    assert "Target.FailedHealthChecks" in register_of(host)["warnings"][0]


def test_a_target_group_that_no_balancer_uses_is_not_awaited(host, fleet):
    add_balancer(fleet).in_use = False

    host.succeed(PLAIN)

    assert await_stack(host, fleet) == ["SUCCESS"]
    assert register_of(host)["warnings"] == []


@pytest.mark.parametrize(
    "action", ["autoscaling:DescribeAutoScalingGroups", "elasticloadbalancing:DescribeTargetHealth"]
)
def test_a_role_that_may_not_ask_sends_success_and_names_the_action(host, fleet, action):
    add_balancer(fleet)
    fleet.inject(Fault("deny", *action.split(":")))

    host.succeed(PLAIN)

    until(lambda: fleet.stack.signals == ["SUCCESS"])
    assert f"the role lacks {action}" in host.agent("status").stdout


@pytest.mark.parametrize("signals", [{"load_balancer": False}, {"codedeploy": True}], ids=str)
def test_the_config_can_send_success_at_once(host, fleet, signals):
    add_balancer(fleet)

    host.succeed({**PLAIN, "signals": signals})

    assert fleet.stack.signals == ["SUCCESS"]
    assert balancer_calls(fleet) == []


def test_a_scale_out_for_which_no_stack_waits_asks_no_balancer(host, fleet):
    add_balancer(fleet)
    fleet.stack.status = "UPDATE_COMPLETE"

    host.succeed(PLAIN)

    assert register_of(host) == {}
    assert host.signals()["cloudformation"] == "not_needed"
    assert balancer_calls(fleet) == []


def test_a_hook_of_codedeploy_sends_success_at_once(host, aws):
    aws.add_stack()
    aws.add_group(hooks=[Hook("bootstrap-launch"), Hook("CodeDeploy-managed-automatic-launch")])
    add_balancer(aws)

    host.succeed(PLAIN)

    assert aws.stack.signals == ["SUCCESS"]


@pytest.mark.parametrize(
    ("flags", "code", "heard"), [(["--load-balancer"], 0, "SUCCESS"), (["--fault", "target-unhealthy"], 1, "FAILURE")]
)
def test_a_rehearsal_plays_the_wait(offline, flags, code, heard):
    result = offline.agent("rehearse", offline.config(PLAIN), "--json", *flags)

    outcome = json.loads(result.stdout)
    assert result.code == code
    assert outcome["heard"]["cloudformation"] == [heard]
    assert outcome["status"]["phases"]["register"]["signals"][0]["state"] == "delivered"
