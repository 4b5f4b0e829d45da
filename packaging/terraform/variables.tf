variable "stage" {
  type        = string
  nullable    = false
  description = "observe only reports; enforce removes an instance whose boot failed; hook also holds each instance back until its verdict. Move one stage at each apply."
  validation {
    condition     = contains(["observe", "enforce", "hook"], var.stage)
    error_message = "The stage must be observe, enforce or hook."
  }
}

variable "group_arn" {
  type        = string
  nullable    = false
  description = "The ARN of the Auto Scaling group."
  validation {
    condition     = can(regex("^arn:[^:]+:autoscaling:[^:]+:[0-9]+:autoScalingGroup:[^:]+:autoScalingGroupName/.", var.group_arn))
    error_message = "Give the group's ARN, such as aws_autoscaling_group.web.arn, and not its name."
  }
}

variable "role" {
  type        = string
  nullable    = false
  description = "The name of the instances' IAM role."
}

variable "user_data" {
  type        = string
  default     = "IyEvYmluL3NoCg==" # This is "#!/bin/sh", for a group that has no userdata.
  nullable    = false
  description = "The group's shell script, in base64, as the launch template takes it."
  validation {
    condition     = can(regex("^#! *(\\S*/)?(env +(-S +)?)?(ba|da|k|z)?sh\\s", base64decode(var.user_data)))
    error_message = "It must be a shell script that begins with its #! line, in base64 and not gzipped. For any other userdata, leave this out, and add the output user_data_part as a MIME part."
  }
  validation {
    condition     = !can(regex("(?m)^[^#\\n]*bootstrap-agent +run\\b", base64decode(var.user_data)))
    error_message = "The script already calls `bootstrap-agent run`. Remove that line, as the module adds its own."
  }
}

variable "evidence" {
  type        = string
  default     = null
  description = "Where each instance leaves its report, for `bootstrap-agent fleet`: s3://BUCKET/PREFIX/."
  validation {
    condition     = var.evidence == null || can(regex("^s3://[a-z0-9.-]+(/[\\w./=-]*)?$", var.evidence))
    error_message = "Write it as s3://BUCKET/PREFIX/, with only letters, digits and _ . / = - in the prefix."
  }
}

variable "flags" {
  type        = list(string)
  default     = []
  nullable    = false
  description = "More arguments for `bootstrap-agent run`, one word to an item, such as [\"--ready\", \"nginx.service\"]."
  validation {
    condition     = !anytrue([for flag in var.flags : can(regex("^--(report-only|evidence)", flag))])
    error_message = "Set stage in place of --report-only, and evidence in place of --evidence: the hook and the policy depend on them."
  }
}

variable "heartbeat_timeout" {
  type        = number
  default     = 300
  nullable    = false
  description = "The seconds for which the hook waits for a silent instance. They must cover its start, up to the userdata's first line, and any reboot."
}
