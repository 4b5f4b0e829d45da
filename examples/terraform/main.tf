# An Auto Scaling group whose instances enter service only once bootstrap-agent has succeeded.

terraform {
  required_version = ">= 1.6"
  required_providers {
    aws = {
      source  = "hashicorp/aws"
      version = "~> 6.0"
    }
  }
}

data "aws_caller_identity" "current" {}
data "aws_partition" "current" {}
data "aws_region" "current" {}

resource "aws_iam_role" "instance" {
  name_prefix = "${var.name}-"
  assume_role_policy = jsonencode({
    Version = "2012-10-17"
    Statement = [{
      Effect    = "Allow"
      Principal = { Service = "ec2.amazonaws.com" }
      Action    = "sts:AssumeRole"
    }]
  })
}

# By name: the group waits for this policy, so the policy cannot refer to the group.
resource "aws_iam_role_policy" "agent" {
  name = "bootstrap-agent"
  role = aws_iam_role.instance.id
  policy = templatefile("${path.module}/policy.json.tftpl", {
    partition = data.aws_partition.current.partition
    region    = data.aws_region.current.region
    account   = data.aws_caller_identity.current.account_id
    group     = var.name
  })
}

resource "aws_iam_instance_profile" "instance" {
  name_prefix = "${var.name}-"
  role        = aws_iam_role.instance.name
}

resource "aws_launch_template" "instance" {
  name_prefix            = "${var.name}-"
  image_id               = var.image_id
  instance_type          = var.instance_type
  vpc_security_group_ids = var.security_groups

  # The config is the userdata, so each version of the template keeps its own.
  user_data = base64encode(templatefile("${path.module}/userdata.tftpl", {
    fingerprint = var.fingerprint
    config      = file("${path.module}/config.yaml")
  }))

  iam_instance_profile {
    arn = aws_iam_instance_profile.instance.arn
  }

  metadata_options {
    http_endpoint = "enabled"
    http_tokens   = "required"
  }
}

resource "aws_autoscaling_group" "group" {
  name                      = var.name
  min_size                  = var.size
  max_size                  = var.size * 2
  vpc_zone_identifier       = var.subnets
  wait_for_capacity_timeout = "15m"

  launch_template {
    id      = aws_launch_template.instance.id
    version = aws_launch_template.instance.latest_version
  }

  # This guards a new group's first instances. Adding it to a group that exists destroys the group: use the module.
  initial_lifecycle_hook {
    name                 = "bootstrap-launch"
    lifecycle_transition = "autoscaling:EC2_INSTANCE_LAUNCHING"
    heartbeat_timeout    = 300
    default_result       = "ABANDON"
  }

  # An old instance goes only once its replacement is in service.
  # No auto_rollback: the provider saves the new template first, so the group would roll back to that one.
  instance_refresh {
    strategy = "Rolling"
    preferences {
      min_healthy_percentage = 100
      max_healthy_percentage = 200
      instance_warmup        = 0
    }
  }

  depends_on = [aws_iam_role_policy.agent]
}

output "group_name" {
  value = aws_autoscaling_group.group.name
}
