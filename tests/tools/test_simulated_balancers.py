"""boto3 understands the simulated balancers, and the simulated group treats them as AWS documents."""

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import ClientError
from harness import until

from agent.tools.simulator import Hook, SimulatedAws
from agent.tools.simulator.balancer import REASONS

ID = "i-0123456789abcdef0"
HOOKS = [Hook("launch"), Hook("drain", "terminate")]
SESSION = boto3.Session()


def client(aws, service):
    keys = aws.instance.current_keys()
    return SESSION.client(
        service,
        endpoint_url=aws.url,
        region_name=aws.instance.region,
        aws_access_key_id=keys.access_key,
        aws_secret_access_key=keys.secret_key,
        aws_session_token=keys.token,
        config=Config(retries={"total_max_attempts": 1}, proxies={}),
    )


def complete(aws, hook, result):
    client(aws, "autoscaling").complete_lifecycle_action(
        AutoScalingGroupName="web-group",
        LifecycleHookName=hook,
        InstanceId=aws.instance.id,
        LifecycleActionResult=result,
    )


def describe_group(aws):
    reply = client(aws, "autoscaling").describe_auto_scaling_groups(AutoScalingGroupNames=["web-group"])
    [group] = reply["AutoScalingGroups"]
    return group


def members(aws):
    return [(each["LifecycleState"], each["HealthStatus"]) for each in describe_group(aws)["Instances"]]


def target_health(aws, balancer):
    reply = client(aws, "elbv2").describe_target_health(TargetGroupArn=balancer.arn, Targets=[{"Id": ID}])
    [description] = reply["TargetHealthDescriptions"]
    return description["TargetHealth"]["State"], description["TargetHealth"].get("Reason")


def classic_health(aws):
    reply = client(aws, "elb").describe_instance_health(LoadBalancerName="web", Instances=[{"InstanceId": ID}])
    [state] = reply["InstanceStates"]
    return state["State"], state["Description"]


def test_a_group_names_its_balancers_and_its_instances(aws):
    aws.add_group().add_peer(health_status="Unhealthy")
    target_group = aws.add_balancer()
    aws.add_balancer("old", "classic")

    group = describe_group(aws)
    assert group["TargetGroupARNs"] == [target_group.arn]
    assert group["LoadBalancerNames"] == ["old"]
    assert [source["Type"] for source in group["TrafficSources"]] == ["elb", "elbv2"]
    assert group["DesiredCapacity"] == 2
    assert members(aws) == [("Pending:Wait", "Healthy"), ("InService", "Unhealthy")]


def test_an_instance_is_registered_only_after_its_launch_hook(aws):
    aws.add_group(hooks=HOOKS)
    balancer = aws.add_balancer()
    assert target_health(aws, balancer) == ("unused", "Target.NotRegistered")
    complete(aws, "launch", "CONTINUE")
    assert target_health(aws, balancer) == ("initial", "Elb.InitialHealthChecking")


def test_the_termination_hook_opens_once_every_balancer_has_drained(aws):
    group = aws.add_group(hooks=HOOKS, state="InService")
    quick = aws.add_balancer("quick", deregistration_delay=0)
    slow = aws.add_balancer("slow")

    group.scale_in()
    until(lambda: ID not in quick.targets)
    assert target_health(aws, slow) == ("draining", "Target.DeregistrationInProgress")
    assert group.target == "Terminated"
    with pytest.raises(ClientError, match="No active Lifecycle Action"):
        complete(aws, "drain", "CONTINUE")

    slow.finish_draining(ID)
    assert group.state == "Terminating:Wait"


@pytest.mark.parametrize(("retains", "state"), [(True, "Terminating:Retained"), (False, "Terminating:Proceed")])
def test_the_lifecycle_policy_decides_what_abandon_does(aws, retains, state):
    group = aws.add_group(hooks=HOOKS, state="InService")
    group.fleet.retains_abandoned = retains
    group.scale_in()
    complete(aws, "drain", "ABANDON")
    assert members(aws) == [(state, "Healthy")]


def test_every_state_and_reason_in_the_sdk_can_be_simulated(aws):
    aws.add_group()
    balancer = aws.add_balancer()
    seen = set()
    for state, reasons in REASONS.items():
        for reason in reasons:
            balancer.set_health(ID, state, reason)
            seen.update(target_health(aws, balancer))

    fields = client(aws, "elbv2").meta.service_model.shape_for("TargetHealth").members
    assert seen >= {*fields["State"].enum, *fields["Reason"].enum}


def test_a_target_group_gives_its_delay_and_whether_it_is_used(aws):
    aws.add_group()
    balancer = aws.add_balancer(deregistration_delay=45)
    balancer.in_use = False
    elbv2 = client(aws, "elbv2")

    [target_group] = elbv2.describe_target_groups(TargetGroupArns=[balancer.arn])["TargetGroups"]
    assert target_group["LoadBalancerArns"] == []
    attributes = elbv2.describe_target_group_attributes(TargetGroupArn=balancer.arn)["Attributes"]
    assert {"Key": "deregistration_delay.timeout_seconds", "Value": "45"} in attributes


def test_a_target_can_leave_and_come_back(aws):
    aws.add_group(state="InService")
    balancer = aws.add_balancer(first_state="healthy")
    elbv2 = client(aws, "elbv2")

    elbv2.deregister_targets(TargetGroupArn=balancer.arn, Targets=[{"Id": ID}])
    assert target_health(aws, balancer) == ("draining", "Target.DeregistrationInProgress")
    elbv2.register_targets(TargetGroupArn=balancer.arn, Targets=[{"Id": ID}])
    assert target_health(aws, balancer) == ("healthy", None)


def test_a_classic_balancer_has_words_of_its_own(aws):
    aws.add_group()
    balancer = aws.add_balancer(kind="classic", first_state="healthy")
    elb = client(aws, "elb")
    request = {"LoadBalancerName": "web", "Instances": [{"InstanceId": ID}]}
    attributes = elb.describe_load_balancer_attributes(LoadBalancerName="web")["LoadBalancerAttributes"]
    assert attributes["ConnectionDraining"] == {"Enabled": True, "Timeout": 300}

    with pytest.raises(ClientError, match="InvalidInstance"):
        classic_health(aws)
    elb.register_instances_with_load_balancer(**request)
    assert classic_health(aws) == ("InService", "N/A")
    elb.deregister_instances_from_load_balancer(**request)
    assert classic_health(aws) == ("InService", "Instance deregistration currently in progress.")
    balancer.finish_draining(ID)
    assert classic_health(aws) == ("OutOfService", "Instance is not currently registered with the LoadBalancer.")


def test_a_role_may_change_only_the_target_groups_that_its_policy_names(aws):
    aws.add_group(state="InService")
    ours = aws.add_balancer("ours")
    theirs = aws.add_balancer("theirs")
    aws.policy = {"Statement": {"Effect": "Allow", "Action": "elasticloadbalancing:*", "Resource": ours.arn}}
    elbv2 = client(aws, "elbv2")

    elbv2.deregister_targets(TargetGroupArn=ours.arn, Targets=[{"Id": ID}])
    with pytest.raises(ClientError, match="AccessDenied"):
        elbv2.deregister_targets(TargetGroupArn=theirs.arn, Targets=[{"Id": ID}])
    # The calls that describe take no resource in a policy.
    with pytest.raises(ClientError, match="AccessDenied"):
        target_health(aws, ours)


def test_two_simulated_instances_share_a_group(aws):
    aws.add_group(hooks=HOOKS, state="InService")
    balancer = aws.add_balancer()
    with SimulatedAws() as second:
        second.join(aws, "i-00000000000000002")
        assert members(aws) == [("InService", "Healthy"), ("Pending:Wait", "Healthy")]
        complete(second, "launch", "CONTINUE")
        assert list(balancer.targets) == [ID, "i-00000000000000002"]
