"""Changes to the group's own resource. None of them replaces the group."""

from __future__ import annotations

from aws_cdk import CfnAutoScalingRollingUpdate, CfnUpdatePolicy, Duration, Token
from aws_cdk.aws_autoscaling import AutoScalingGroup, CfnAutoScalingGroup

_ROLLING_UPDATE = "UpdatePolicy.AutoScalingRollingUpdate"


def roll_by_default(resource: CfnAutoScalingGroup) -> None:
    """Make a new config replace the instances, unless the group has its own way of doing that."""
    own = resource.cfn_options.update_policy or CfnUpdatePolicy()
    # Older releases of the CDK do not know this policy.
    instance_refresh = getattr(own, "auto_scaling_instance_refresh", None)
    if own.auto_scaling_rolling_update or own.auto_scaling_replacing_update or instance_refresh:
        return
    resource.cfn_options.update_policy = CfnUpdatePolicy(
        auto_scaling_rolling_update=CfnAutoScalingRollingUpdate(),
        auto_scaling_scheduled_action=own.auto_scaling_scheduled_action,
    )


def keep_instances_in_service(group: AutoScalingGroup, resource: CfnAutoScalingGroup) -> None:
    """New userdata starts the group's rolling update, in which CloudFormation by default keeps none in service."""
    rolling_update = _rolling_update(resource)
    if not rolling_update or rolling_update.min_instances_in_service is not None:
        return
    # CloudFormation refuses any number but 0 for a launch configuration with a Spot price.
    if group.spot_price:
        return

    are_sizes_known = not Token.is_unresolved(resource.min_size) and not Token.is_unresolved(resource.max_size)
    if not are_sizes_known or int(resource.max_size) < 2:
        raise ValueError(
            f"{group.node.path}: a rolling update might keep no instance in service: "
            "give the group a max_capacity of 2 or more, or set min_instances_in_service in its update policy"
        )
    wanted = max(int(resource.min_size), 1)
    most_allowed = int(resource.max_size) - 1
    resource.add_override(f"{_ROLLING_UPDATE}.MinInstancesInService", min(wanted, most_allowed))


def wait_for_signals(resource: CfnAutoScalingGroup, timeout: Duration) -> None:
    """These are overrides, so that the rest of the group's own policies is kept."""
    creation_policy = resource.cfn_options.creation_policy
    own_signal = creation_policy.resource_signal if creation_policy else None
    if not own_signal or own_signal.count is None:
        resource.add_override("CreationPolicy.ResourceSignal.Count", resource.desired_capacity or resource.min_size)
    resource.add_override("CreationPolicy.ResourceSignal.Timeout", timeout.to_iso_string())
    if _rolling_update(resource):
        resource.add_override(f"{_ROLLING_UPDATE}.WaitOnResourceSignals", True)
        resource.add_override(f"{_ROLLING_UPDATE}.PauseTime", timeout.to_iso_string())


def add_hook(resource: CfnAutoScalingGroup) -> None:
    """add_lifecycle_hook() would make a resource of its own, which comes too late for a new group's first instances."""
    own_hooks = resource.lifecycle_hook_specification_list or []
    hook = CfnAutoScalingGroup.LifecycleHookSpecificationProperty(
        lifecycle_hook_name="bootstrap-launch",
        lifecycle_transition="autoscaling:EC2_INSTANCE_LAUNCHING",
        heartbeat_timeout=300,
        default_result="ABANDON",
    )
    resource.lifecycle_hook_specification_list = [*own_hooks, hook]


def _rolling_update(resource: CfnAutoScalingGroup) -> CfnAutoScalingRollingUpdate | None:
    update_policy = resource.cfn_options.update_policy
    return update_policy.auto_scaling_rolling_update if update_policy else None
