#!/bin/sh
# Checks a config and the stack against each other, uploads the config, and creates or updates the stack.
set -eu
if [ $# -lt 3 ]; then
    echo "usage: $0 STACK BUCKET CONFIG ImageId=ami-... VpcId=vpc-... Subnets=subnet-...,subnet-... [Clients=CIDR] [Size=N]" >&2
    exit 2
fi
stack=$1 bucket=$2 config=$3
shift 3

template=$(dirname "$0")/stack.yaml
bootstrap-agent validate "$template" --config "$config"
fingerprint=$(bootstrap-agent fingerprint "$config")
aws s3 cp "$config" "s3://$bucket/$stack/$fingerprint.yaml"
aws cloudformation deploy --stack-name "$stack" --template-file "$template" \
    --capabilities CAPABILITY_IAM --no-fail-on-empty-changeset \
    --parameter-overrides "ConfigBucket=$bucket" "Fingerprint=$fingerprint" "$@"
