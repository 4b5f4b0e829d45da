#!/bin/bash
# For the ECS-optimized Amazon Linux 2023 image, with the agent installed. The launch ends once the host has joined:
# the ECS agent answers at this address only after it has registered with its cluster.
bootstrap-agent run --after-cloud-init --deadline 10m --ready http://127.0.0.1:51678/v1/metadata
set -euo pipefail

cat >>/etc/ecs/ecs.config <<'END'
ECS_CLUSTER=prod
ECS_AWSVPC_BLOCK_IMDS=true
END
