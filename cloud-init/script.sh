#!/bin/sh
# Runs the config that is baked into the image, /etc/bootstrap-agent/config.yaml.
# To keep it elsewhere, name it: bootstrap-agent run s3://bucket/web.yaml
exec bootstrap-agent run
