"""The statements that `bootstrap-agent policy` prints without a config, so that synthesis does not need the agent."""

from __future__ import annotations

import re

from aws_cdk import Aws
from aws_cdk.aws_iam import PolicyStatement

STACK_TAG = "aws:cloudformation:stack-id"


def statements_without_config() -> list[PolicyStatement]:
    in_this_region = {"StringEquals": {"aws:RequestedRegion": Aws.REGION}}
    location = f"{Aws.REGION}:{Aws.ACCOUNT_ID}"
    return [
        PolicyStatement(
            sid="FindTheGroup",
            actions=[
                "autoscaling:DescribeAutoScalingGroups",
                "autoscaling:DescribeAutoScalingInstances",
                "autoscaling:DescribeLifecycleHooks",
            ],
            resources=["*"],
            conditions=in_this_region,
        ),
        PolicyStatement(
            sid="TellTheGroup",
            actions=[
                "autoscaling:CompleteLifecycleAction",
                "autoscaling:RecordLifecycleActionHeartbeat",
                "autoscaling:SetInstanceHealth",
            ],
            resources=[f"arn:{Aws.PARTITION}:autoscaling:{location}:autoScalingGroup:*:autoScalingGroupName/*"],
            conditions={"StringEquals": {f"autoscaling:ResourceTag/{STACK_TAG}": Aws.STACK_ID}},
        ),
        PolicyStatement(
            sid="AskTheBalancers",
            actions=[
                "elasticloadbalancing:DescribeInstanceHealth",
                "elasticloadbalancing:DescribeTargetGroups",
                "elasticloadbalancing:DescribeTargetHealth",
            ],
            resources=["*"],
            conditions=in_this_region,
        ),
        PolicyStatement(
            sid="ReadTags",
            actions=["ec2:DescribeTags"],
            resources=["*"],
            conditions=in_this_region,
        ),
    ]


def evidence_statement(url: str) -> PolicyStatement:
    if not re.fullmatch(r"s3://[^/*?][^*?]*", url):
        raise ValueError(f"evidence: write it as s3://BUCKET/PREFIX/, with no * or ?, not {url}")
    folder = url.removeprefix("s3://").rstrip("/")
    arn = f"arn:{Aws.PARTITION}:s3:::{folder}"
    # It has no Sid, as a config that sets `evidence` brings a statement with that one.
    return PolicyStatement(actions=["s3:PutObject"], resources=[f"{arn}/i-*", f"{arn}/runs/*"])
