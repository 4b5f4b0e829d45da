#cloud-config
# First, so that the hook gets its heartbeats from the start. The steps run once cloud-init has ended well.
# If this is one of several parts, put the line in a script part instead: one part's bootcmd replaces another's.
bootcmd:
  - [bootstrap-agent, run, --after-cloud-init]

write_files:
  - path: /etc/bootstrap-agent/config.yaml
    permissions: "0600"
    content: |
      steps:
        - file: /etc/motd
          content: "Welcome to {{ instance.id }}\n"
