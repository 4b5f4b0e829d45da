#!/bin/bash
bootstrap-agent run --after-cloud-init # the one new line
set -euo pipefail

echo "Welcome to $(hostname)" >/etc/motd
