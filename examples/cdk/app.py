"""A group of web servers, in a network that you already have."""

import os
from pathlib import Path

from aws_cdk import Annotations, App, Duration, Environment, Stack
from aws_cdk import aws_autoscaling as autoscaling
from aws_cdk import aws_ec2 as ec2
from aws_cdk import aws_iam as iam
from bootstrap_agent_cdk import Bootstrap

SIZE = 2


class Web(Stack):
    def __init__(self, app: App, name: str, *, config: Path, env: Environment) -> None:
        super().__init__(app, name, env=env)
        given = self.node.get_context
        vpc = ec2.Vpc.from_vpc_attributes(
            self,
            "Vpc",
            vpc_id=given("vpc"),
            private_subnet_ids=given("subnets").split(","),
            availability_zones=["unused"],  # CDK asks for one, but the group names only its subnets.
        )
        Annotations.of(vpc).acknowledge_warning("@aws-cdk/aws-ec2:noSubnetRouteTableId")
        template = ec2.LaunchTemplate(
            self,
            "LaunchTemplate",
            machine_image=ec2.MachineImage.generic_linux({self.region: given("image")}),
            instance_type=ec2.InstanceType(self.node.try_get_context("instance_type") or "t3.micro"),
            security_group=ec2.SecurityGroup.from_security_group_id(self, "SecurityGroup", given("security_group")),
            role=iam.Role(self, "Role", assumed_by=iam.ServicePrincipal("ec2.amazonaws.com")),
            user_data=ec2.UserData.for_linux(),
            require_imdsv2=True,
        )
        group = autoscaling.AutoScalingGroup(
            self,
            "Group",
            vpc=vpc,
            launch_template=template,
            min_capacity=SIZE,
            max_capacity=10,  # This is above SIZE, to leave a rolling update room.
        )
        Bootstrap(self, "Bootstrap", group=group, stage="hook", config=config, timeout=Duration.minutes(15))


if __name__ == "__main__":
    app = App(analytics_reporting=False)
    env = Environment(account=os.environ["CDK_DEFAULT_ACCOUNT"], region=os.environ["CDK_DEFAULT_REGION"])
    Web(app, "web", config=Path(__file__).with_name("config.yaml"), env=env)
    app.synth()
