// A group as it is before the agent.

import { Stack } from "aws-cdk-lib";
import * as autoscaling from "aws-cdk-lib/aws-autoscaling";
import * as ec2 from "aws-cdk-lib/aws-ec2";
import { Construct } from "constructs";

export class Web extends Stack {
  constructor(scope: Construct, id: string) {
    super(scope, id);
    const group = new autoscaling.AutoScalingGroup(this, "Group", {
      vpc: new ec2.Vpc(this, "Vpc", { maxAzs: 1 }),
      instanceType: new ec2.InstanceType("t3.micro"),
      machineImage: ec2.MachineImage.fromSsmParameter("/web/image"),
      minCapacity: 2,
      maxCapacity: 4,
      updatePolicy: autoscaling.UpdatePolicy.rollingUpdate({ minInstancesInService: 2 }),
    });
    group.addUserData("set -eu", "start-app");
  }
}
