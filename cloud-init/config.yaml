#!/usr/bin/env bootstrap-agent
# The userdata is the config itself.
steps:
  - file: /etc/motd
    content: "Welcome to {{ instance.id }}\n"
