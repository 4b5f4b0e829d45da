name: bootstrap-agent
description: Installs bootstrap-agent from a wheelhouse in S3.
schemaVersion: 1.0

parameters:
  - Wheelhouse:
      type: string
      description: The s3:// address of wheelhouse.tar.gz. The build instance's role must be able to read it.
  - Sha256:
      type: string
      description: Its digest, which `make wheelhouse` prints.

phases:
  - name: build
    steps:
      - name: Download
        action: S3Download
        inputs:
          - source: "{{ Wheelhouse }}"
            destination: /root/bootstrap-agent-wheelhouse.tar.gz
      - name: Install
        action: ExecuteBash
        inputs:
          commands:
            - |
              set -eu
              archive=/root/bootstrap-agent-wheelhouse.tar.gz
              echo '{{ Sha256 }}'"  $archive" | sha256sum --check --strict
              unpacked=$(mktemp -d)
              tar -xzf "$archive" -C "$unpacked"
              sh "$unpacked/wheelhouse/install.sh" --os-packages
              rm -r "$unpacked" "$archive"

  # After every component's build phase, and before the snapshot.
  - name: validate
    steps:
      - name: Clean
        action: ExecuteBash
        inputs:
          commands:
            - |
              set -eu
              systemctl is-enabled bootstrap-agent.service
              /usr/local/bin/bootstrap-agent clean
