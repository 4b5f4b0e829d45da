#cloud-config
write_files:
  - path: /etc/bootstrap-agent/config.yaml
    permissions: "0600"
    content: |
      steps:
        - file: /etc/motd
          content: "Welcome to {{ instance.id }}\n"

runcmd:
  # Keep this last: cloud-init reports only the last command's exit status.
  - [bootstrap-agent, run]
