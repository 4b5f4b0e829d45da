"""Elastic Load Balancing's API for classic balancers."""

from __future__ import annotations

import math

from .account import Account
from .balancer import Balancer, Health
from .policy import authorize, tag_context
from .replies import AwsError, required, result
from .request import Request
from .server import Reply

_FAILED = "Instance has failed at least the UnhealthyThreshold number of health checks consecutively."
_NOT_YET_PASSED = "Instance has not passed the configured HealthyThreshold number of health checks consecutively."
_WRONG_ZONE = "Instance is in the EC2 Availability Zone for which LoadBalancer is not configured to route traffic to."
# Each of a target group's reasons has a State, a ReasonCode and a Description here.
# The words are from InstanceState in the API reference. Which go together is a guess, unless it is marked as reported.
_STATES = {
    None: ("InService", "N/A", "N/A"),
    # Reported.
    "Elb.RegistrationInProgress": ("OutOfService", "ELB", "Instance registration is still in progress."),
    # Reported: an instance is still InService while it drains.
    "Target.DeregistrationInProgress": ("InService", "N/A", "Instance deregistration currently in progress."),
    "Elb.InitialHealthChecking": ("OutOfService", "Instance", _NOT_YET_PASSED),
    "Elb.InternalError": ("Unknown", "ELB", "A transient error occurred. Please try again later."),
    "Target.FailedHealthChecks": ("OutOfService", "Instance", _FAILED),
    "Target.ResponseCodeMismatch": ("OutOfService", "Instance", _FAILED),
    "Target.Timeout": ("OutOfService", "Instance", _FAILED),
    "Target.InvalidState": ("OutOfService", "Instance", "Instance is in stopped state."),
    "Target.NotInUse": ("OutOfService", "ELB", _WRONG_ZONE),
    "Target.NotRegistered": ("OutOfService", "N/A", "Instance is not currently registered with the LoadBalancer."),
}


def describe_instance_health(aws: Account, request: Request) -> Reply:
    authorize(aws, request)
    balancer = _named_balancer(aws, request)
    instances = _instances_in(request) or list(balancer.targets)
    for instance in instances:
        # Reported: an instance that has left has a state, but one that was never registered is an error.
        if instance not in balancer.targets and instance not in balancer.former_targets:
            raise AwsError(400, "InvalidInstance", f"Could not find EC2 instance {instance}.")
    states = [_describe_instance(instance, balancer.health_of(instance)) for instance in instances]
    return result(request, {"InstanceStates": states})


def describe_attributes(aws: Account, request: Request) -> Reply:
    authorize(aws, request)
    delay = math.ceil(_named_balancer(aws, request).deregistration_delay)
    # The API reference's example shows that the default timeout is given even while draining is off.
    draining = {"Enabled": delay > 0, "Timeout": delay or 300}
    return result(request, {"LoadBalancerAttributes": {"ConnectionDraining": draining}})


def register_instances(aws: Account, request: Request) -> Reply:
    balancer = _balancer_to_change(aws, request)
    for instance in _instances_in(request):
        balancer.register(instance)
    return _remaining_instances(request, balancer)


def deregister_instances(aws: Account, request: Request) -> Reply:
    balancer = _balancer_to_change(aws, request)
    for instance in _instances_in(request):
        balancer.deregister(instance)
    return _remaining_instances(request, balancer)


def _describe_instance(instance: str, health: Health) -> dict[str, str]:
    state, reason_code, description = _STATES[health.reason]
    return {"InstanceId": instance, "State": state, "ReasonCode": reason_code, "Description": description}


def _remaining_instances(request: Request, balancer: Balancer) -> Reply:
    remaining = [target for target, health in balancer.targets.items() if health.state != "draining"]
    return result(request, {"Instances": [{"InstanceId": instance} for instance in remaining]})


def _instances_in(request: Request) -> list[str]:
    return request.member_fields("Instances.member", "InstanceId")


def _named_balancer(aws: Account, request: Request) -> Balancer:
    name = required(request, "LoadBalancerName")
    for balancer in aws.balancers:
        if balancer.is_classic and balancer.name == name:
            return balancer
    # The text is reported.
    raise AwsError(400, "LoadBalancerNotFound", f"There is no ACTIVE Load Balancer named '{name}'")


def _balancer_to_change(aws: Account, request: Request) -> Balancer:
    balancer = _named_balancer(aws, request)
    authorize(aws, request, balancer.arn, tag_context("elasticloadbalancing", balancer.tags))
    return balancer
