#!/bin/sh
# Holds the deployment until the boot has ended, and fails it unless the boot succeeded.
PATH=$PATH:/usr/local/bin
exec bootstrap-agent status --wait --timeout 15m
