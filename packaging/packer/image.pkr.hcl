# An AMI with bootstrap-agent in it. From the root of the repository:
#   make wheelhouse
#   packer init packaging/packer
#   packer build -var region=us-east-1 packaging/packer

packer {
  required_plugins {
    amazon = {
      source  = "github.com/hashicorp/amazon"
      version = "~> 1.3"
    }
  }
}

variable "region" {
  type = string
}

variable "os" {
  type    = string
  default = "al2023"
  validation {
    condition     = contains(["al2023", "debian12", "rhel9", "ubuntu2404"], var.os)
    error_message = "Choose al2023, debian12, rhel9 or ubuntu2404."
  }
}

variable "architecture" {
  type    = string
  default = "x86_64"
  validation {
    condition     = contains(["x86_64", "arm64"], var.architecture)
    error_message = "Choose x86_64 or arm64."
  }
}

variable "subnet_id" {
  type        = string
  default     = null
  description = "By default, one of the default VPC's."
}

variable "wheelhouse" {
  type    = string
  default = "dist/wheelhouse.tar.gz"
}

variable "install_flags" {
  type        = string
  default     = ""
  description = "For `bootstrap-agent install`, such as --require-run 10m."
}

locals {
  bases = {
    al2023     = { owner = "amazon", name = "al2023-ami-2023.*", user = "ec2-user" }
    debian12   = { owner = "136693071363", name = "debian-12-a*", user = "admin" }
    rhel9      = { owner = "309956199498", name = "RHEL-9.*_HVM-*", user = "ec2-user" }
    ubuntu2404 = { owner = "099720109477", name = "ubuntu/images/hvm-ssd-gp3/ubuntu-noble-24.04-*-server-*", user = "ubuntu" }
  }
  base = local.bases[var.os]
}

source "amazon-ebs" "image" {
  region                    = var.region
  subnet_id                 = var.subnet_id
  ami_name                  = "bootstrap-agent-${var.os}-${var.architecture}-${formatdate("YYYYMMDD-hhmmss", timestamp())}"
  instance_type             = var.architecture == "arm64" ? "t4g.small" : "t3.small"
  imds_support              = "v2.0"
  ssh_username              = local.base.user
  ssh_clear_authorized_keys = true
  temporary_key_pair_type   = "ed25519"

  source_ami_filter {
    owners      = [local.base.owner]
    most_recent = true
    filters = {
      name         = local.base.name
      architecture = var.architecture
    }
  }
}

build {
  sources = ["source.amazon-ebs.image"]

  provisioner "file" {
    source      = var.wheelhouse
    destination = "/var/tmp/wheelhouse.tar.gz"
  }

  provisioner "shell" {
    inline = [
      # It may still be setting up the package mirrors. It exits 2 after mere warnings.
      "sudo cloud-init status --wait || test $? = 2",
      "unpacked=$(mktemp -d)",
      "tar -xzf /var/tmp/wheelhouse.tar.gz -C \"$unpacked\"",
      "sudo sh \"$unpacked/wheelhouse/install.sh\" --os-packages -- ${var.install_flags}",
      "rm -r \"$unpacked\" /var/tmp/wheelhouse.tar.gz",
    ]
  }

  # Your own provisioners go here, so that `clean` stays last.

  provisioner "shell" {
    inline = ["sudo /usr/local/bin/bootstrap-agent clean"]
  }
}
