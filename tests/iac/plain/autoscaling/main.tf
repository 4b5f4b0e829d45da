# This has the shape of terraform-aws-modules/autoscaling: counted resources, generated names,
# create_before_destroy, and that module's names for the inputs and outputs.

variable "name" {
  type = string
}

variable "user_data" {
  type = string
}

resource "aws_iam_role" "this" {
  count       = 1
  name_prefix = "${var.name}-"
  assume_role_policy = jsonencode({
    Version   = "2012-10-17"
    Statement = [{ Effect = "Allow", Principal = { Service = "ec2.amazonaws.com" }, Action = "sts:AssumeRole" }]
  })
}

resource "aws_iam_instance_profile" "this" {
  count = 1
  role  = aws_iam_role.this[0].name
}

resource "aws_launch_template" "this" {
  count         = 1
  name_prefix   = "${var.name}-"
  image_id      = "ami-12345678"
  instance_type = "t3.micro"
  user_data     = var.user_data

  iam_instance_profile {
    arn = aws_iam_instance_profile.this[0].arn
  }

  lifecycle {
    create_before_destroy = true
  }
}

resource "aws_autoscaling_group" "this" {
  count                     = 1
  name_prefix               = "${var.name}-"
  min_size                  = 0
  max_size                  = 4
  availability_zones        = ["us-east-1a"]
  wait_for_capacity_timeout = "0"

  launch_template {
    id      = aws_launch_template.this[0].id
    version = aws_launch_template.this[0].latest_version
  }

  lifecycle {
    create_before_destroy = true
  }
}

output "autoscaling_group_arn" {
  value = try(aws_autoscaling_group.this[0].arn, null)
}

output "iam_role_name" {
  value = try(aws_iam_role.this[0].name, null)
}
