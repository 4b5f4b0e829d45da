# Adds bootstrap-agent to an Auto Scaling group that exists. See docs/terraform.md.

terraform {
  required_version = ">= 1.6"
  required_providers {
    aws = {
      source  = "hashicorp/aws"
      version = ">= 5.0"
    }
  }
}

locals {
  group = regex("^arn:(?P<partition>[^:]+):autoscaling:(?P<region>[^:]+):(?P<account>[0-9]+):.*?:autoScalingGroupName/(?P<name>.+)$", var.group_arn)
}

resource "aws_iam_role_policy" "agent" {
  name_prefix = "bootstrap-agent-"
  role        = var.role
  policy = jsonencode({
    Version   = "2012-10-17"
    Statement = concat(local.statements, local.evidence_statements)
  })
}

# This is a resource of its own, because a change to a group's initial_lifecycle_hook replaces the group.
resource "aws_autoscaling_lifecycle_hook" "launch" {
  count = var.stage == "hook" ? 1 : 0

  name                   = "bootstrap-launch"
  autoscaling_group_name = local.group.name
  lifecycle_transition   = "autoscaling:EC2_INSTANCE_LAUNCHING"
  heartbeat_timeout      = var.heartbeat_timeout
  default_result         = "ABANDON"

  depends_on = [aws_iam_role_policy.agent]
}
