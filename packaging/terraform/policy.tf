# These are the statements that `bootstrap-agent policy` prints for this group.

locals {
  in_this_region = { StringEquals = { "aws:RequestedRegion" = local.group.region } }
  arn_start      = "arn:${local.group.partition}"
  location       = "${local.group.region}:${local.group.account}"

  statements = [
    {
      Sid    = "FindTheGroup"
      Effect = "Allow"
      Action = [
        "autoscaling:DescribeAutoScalingGroups",
        "autoscaling:DescribeAutoScalingInstances",
        "autoscaling:DescribeLifecycleHooks",
      ]
      Resource  = ["*"]
      Condition = local.in_this_region
    },
    {
      Sid    = "TellTheGroup"
      Effect = "Allow"
      Action = [
        "autoscaling:CompleteLifecycleAction",
        "autoscaling:RecordLifecycleActionHeartbeat",
        "autoscaling:SetInstanceHealth",
      ]
      Resource = ["${local.arn_start}:autoscaling:${local.location}:autoScalingGroup:*:autoScalingGroupName/${local.group.name}"]
    },
    {
      Sid    = "AskTheBalancers"
      Effect = "Allow"
      Action = [
        "elasticloadbalancing:DescribeInstanceHealth",
        "elasticloadbalancing:DescribeTargetGroups",
        "elasticloadbalancing:DescribeTargetHealth",
      ]
      Resource  = ["*"]
      Condition = local.in_this_region
    },
    {
      Sid       = "ReadTags"
      Effect    = "Allow"
      Action    = ["ec2:DescribeTags"]
      Resource  = ["*"]
      Condition = local.in_this_region
    },
  ]

  evidence_folders = [for url in compact([var.evidence]) : trim(trimprefix(url, "s3://"), "/")]
  evidence_statements = [
    for folder in local.evidence_folders : {
      Sid      = "WriteEvidence"
      Effect   = "Allow"
      Action   = ["s3:PutObject"]
      Resource = ["${local.arn_start}:s3:::${folder}/i-*", "${local.arn_start}:s3:::${folder}/runs/*"]
    }
  ]
}
