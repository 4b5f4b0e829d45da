variable "name" {
  type        = string
  default     = "web"
  description = "Of the group."
}

variable "image_id" {
  type        = string
  description = "An AMI with bootstrap-agent installed."
}

variable "instance_type" {
  type    = string
  default = "t3.micro"
}

variable "subnets" {
  type        = list(string)
  description = "They need a route to AWS's APIs and to the package mirrors."
}

variable "security_groups" {
  type = list(string)
}

variable "size" {
  type    = number
  default = 2
}

variable "fingerprint" {
  type        = string
  default     = "none"
  description = "What `bootstrap-agent fingerprint config.yaml` prints. A new one replaces the instances."
  validation {
    condition     = can(regex("^[a-z0-9:]+$", var.fingerprint))
    error_message = "It is empty or is not one digest: see whether `bootstrap-agent fingerprint` failed."
  }
}
