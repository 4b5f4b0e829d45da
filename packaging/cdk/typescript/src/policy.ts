// The statements that `bootstrap-agent policy` prints without a config. They are here so that synthesis needs no Python.

import { Aws } from "aws-cdk-lib";
import { PolicyStatement } from "aws-cdk-lib/aws-iam";

export const STACK_TAG = "aws:cloudformation:stack-id";

export function statementsWithoutConfig(): PolicyStatement[] {
  const inThisRegion = { StringEquals: { "aws:RequestedRegion": Aws.REGION } };
  const location = `${Aws.REGION}:${Aws.ACCOUNT_ID}`;
  return [
    new PolicyStatement({
      sid: "FindTheGroup",
      actions: [
        "autoscaling:DescribeAutoScalingGroups",
        "autoscaling:DescribeAutoScalingInstances",
        "autoscaling:DescribeLifecycleHooks",
      ],
      resources: ["*"],
      conditions: inThisRegion,
    }),
    new PolicyStatement({
      sid: "TellTheGroup",
      actions: [
        "autoscaling:CompleteLifecycleAction",
        "autoscaling:RecordLifecycleActionHeartbeat",
        "autoscaling:SetInstanceHealth",
      ],
      resources: [`arn:${Aws.PARTITION}:autoscaling:${location}:autoScalingGroup:*:autoScalingGroupName/*`],
      conditions: { StringEquals: { [`autoscaling:ResourceTag/${STACK_TAG}`]: Aws.STACK_ID } },
    }),
    new PolicyStatement({
      sid: "AskTheBalancers",
      actions: [
        "elasticloadbalancing:DescribeInstanceHealth",
        "elasticloadbalancing:DescribeTargetGroups",
        "elasticloadbalancing:DescribeTargetHealth",
      ],
      resources: ["*"],
      conditions: inThisRegion,
    }),
    new PolicyStatement({
      sid: "ReadTags",
      actions: ["ec2:DescribeTags"],
      resources: ["*"],
      conditions: inThisRegion,
    }),
  ];
}

export function evidenceStatement(url: string): PolicyStatement {
  if (!/^s3:\/\/[^/*?][^*?]*$/.test(url)) {
    throw new Error(`evidence: write it as s3://BUCKET/PREFIX/, with no * or ?, not ${url}`);
  }
  const folder = url.slice("s3://".length).replace(/\/+$/, "");
  const arn = `arn:${Aws.PARTITION}:s3:::${folder}`;
  // It has no Sid, as a config that sets `evidence` brings a statement with that one.
  return new PolicyStatement({ actions: ["s3:PutObject"], resources: [`${arn}/i-*`, `${arn}/runs/*`] });
}
