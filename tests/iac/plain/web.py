"""A group as it is before the agent."""

from aws_cdk import Stack
from aws_cdk import aws_autoscaling as autoscaling
from aws_cdk import aws_ec2 as ec2
from constructs import Construct


class Web(Stack):
    def __init__(self, scope: Construct, id: str) -> None:
        super().__init__(scope, id)
        group = autoscaling.AutoScalingGroup(
            self,
            "Group",
            vpc=ec2.Vpc(self, "Vpc", max_azs=1),
            instance_type=ec2.InstanceType("t3.micro"),
            machine_image=ec2.MachineImage.from_ssm_parameter("/web/image"),
            min_capacity=2,
            max_capacity=4,
            update_policy=autoscaling.UpdatePolicy.rolling_update(min_instances_in_service=2),
        )
        group.add_user_data("set -eu", "start-app")
