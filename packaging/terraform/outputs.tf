# The group depends on its userdata, so nothing in this file may refer to group_arn or to a resource.

locals {
  words = concat(
    ["bootstrap-agent", "run", "--after-cloud-init"],
    var.stage == "observe" ? ["--report-only"] : [],
    var.evidence == null ? [] : ["--evidence", var.evidence],
    var.flags,
  )
  quoted_words = [
    for word in local.words : can(regex("^[\\w@%+=:,./-]+$", word)) ? word : "'${replace(word, "'", "'\"'\"'")}'"
  ]
  line = join(" ", local.quoted_words)

  script = regex("(?s)^(?P<first_line>[^\\n]*)\\n?(?P<rest>.*)$", base64decode(var.user_data))
}

output "user_data" {
  description = "The script with the agent's line as its first command, in base64, for the launch template."
  value       = base64encode("${local.script.first_line}\n${local.line}\n${local.script.rest}")
}

output "user_data_part" {
  description = "The agent's line as a part of its own, for multipart userdata."
  value = {
    # cloud-init runs scripts in the order of their names.
    filename     = "00-bootstrap-agent"
    content_type = "text/x-shellscript"
    content      = "#!/bin/sh\n${local.line}\n"
  }
}
