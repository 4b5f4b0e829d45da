# `tofu test` or `terraform test`: a plan against a mock of the provider, which calls nothing.

mock_provider "aws" {
  mock_resource "aws_iam_instance_profile" {
    defaults = { arn = "arn:aws:iam::123456789012:instance-profile/web" }
  }
  mock_resource "aws_launch_template" {
    defaults = { id = "lt-0123456789abcdef0" }
  }
}

run "plan" {
  command = plan

  variables {
    image_id        = "ami-0123456789abcdef0"
    subnets         = ["subnet-0123456789abcdef0"]
    security_groups = ["sg-0123456789abcdef0"]
    fingerprint     = "0a1b2c"
  }

  assert {
    condition     = startswith(base64decode(aws_launch_template.instance.user_data), "#!/usr/bin/env bootstrap-agent\n# fingerprint: 0a1b2c\n${file("config.yaml")}")
    error_message = "The userdata must be the config, under the agent's #! line and the fingerprint."
  }

  assert {
    condition     = one(aws_autoscaling_group.group.initial_lifecycle_hook).default_result == "ABANDON"
    error_message = "An instance that stays silent must not enter service."
  }
}
