// Changes to the group's own resource. None of them replaces the group.

import { Duration, Stack } from "aws-cdk-lib";
import { AutoScalingGroup, CfnAutoScalingGroup } from "aws-cdk-lib/aws-autoscaling";

const ROLLING_UPDATE = "UpdatePolicy.AutoScalingRollingUpdate";

/** Makes a new config replace the instances, unless the group has its own way of doing that. */
export function rollByDefault(resource: CfnAutoScalingGroup): void {
  const own = resource.cfnOptions.updatePolicy;
  if (own?.autoScalingRollingUpdate || own?.autoScalingReplacingUpdate || own?.autoScalingInstanceRefresh) {
    return;
  }
  resource.cfnOptions.updatePolicy = { ...own, autoScalingRollingUpdate: {} };
}

/** New userdata starts the group's rolling update, in which CloudFormation by default keeps no instance in service. */
export function keepInstancesInService(group: AutoScalingGroup, resource: CfnAutoScalingGroup): void {
  const rollingUpdate = resource.cfnOptions.updatePolicy?.autoScalingRollingUpdate;
  if (!rollingUpdate || rollingUpdate.minInstancesInService !== undefined) {
    return;
  }
  // CloudFormation refuses any number but 0 for a launch configuration with a Spot price.
  if (group.spotPrice) {
    return;
  }

  // The number must be below the group's largest size. It is NaN if either size is known only at deployment.
  const wanted = Math.max(Number(resource.minSize), 1);
  const mostAllowed = Number(resource.maxSize) - 1;
  const kept = Math.min(wanted, mostAllowed);
  if (Number.isNaN(kept) || kept < 1) {
    throw new Error(
      `${group.node.path}: a rolling update might keep no instance in service: ` +
        "give the group a maxCapacity of 2 or more, or set minInstancesInService in its update policy",
    );
  }
  resource.addOverride(`${ROLLING_UPDATE}.MinInstancesInService`, kept);
}

/** These are overrides, so that the rest of the group's own policies is kept. */
export function waitForSignals(resource: CfnAutoScalingGroup, timeout: Duration): void {
  const ownCount = resource.cfnOptions.creationPolicy?.resourceSignal?.count;
  resource.addOverride("CreationPolicy.ResourceSignal.Count", ownCount ?? resource.desiredCapacity ?? resource.minSize);
  resource.addOverride("CreationPolicy.ResourceSignal.Timeout", timeout.toIsoString());
  if (resource.cfnOptions.updatePolicy?.autoScalingRollingUpdate) {
    resource.addOverride(`${ROLLING_UPDATE}.WaitOnResourceSignals`, true);
    resource.addOverride(`${ROLLING_UPDATE}.PauseTime`, timeout.toIsoString());
  }
}

/** addLifecycleHook() would make a resource of its own, which comes too late for a new group's first instances. */
export function addHook(resource: CfnAutoScalingGroup): void {
  const ownHooks = Stack.of(resource).resolve(resource.lifecycleHookSpecificationList) ?? [];
  const hook: CfnAutoScalingGroup.LifecycleHookSpecificationProperty = {
    lifecycleHookName: "bootstrap-launch",
    lifecycleTransition: "autoscaling:EC2_INSTANCE_LAUNCHING",
    heartbeatTimeout: 300,
    defaultResult: "ABANDON",
  };
  resource.lifecycleHookSpecificationList = [...ownHooks, hook];
}
