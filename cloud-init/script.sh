#!/bin/sh
# Runs the config that is baked into the image, /etc/bootstrap-agent/config.yaml.
# To keep it elsewhere, name an object that never changes: bootstrap-agent run s3://bucket/web/FINGERPRINT.yaml
exec bootstrap-agent run
