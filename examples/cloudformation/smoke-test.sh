#!/bin/sh
# On real AWS: creates the example stack, sees a good launch and a failing one, and deletes all that it made.
# It starts a load balancer and about three small instances, which cost money.
set -eu
if [ $# -lt 3 ]; then
    echo "usage: $0 ImageId=ami-... VpcId=vpc-... Subnets=subnet-...,subnet-... [InstanceType=t4g.micro]" >&2
    exit 2
fi
export AWS_PAGER=""
here=$(dirname "$0")
name=bootstrap-agent-smoke-$(od -An -N6 -tx1 /dev/urandom | tr -d ' ') # of the stack and of the bucket

fail() {
    echo "FAILED: $1" >&2
    exit 1
}

stack() { aws cloudformation describe-stacks --stack-name "$name" --output text --query "Stacks[0].$1"; }

events() {
    aws cloudformation describe-stack-events --stack-name "$name" --output text \
        --query 'StackEvents[].[Timestamp,LogicalResourceId,ResourceStatus,ResourceStatusReason]'
}

sender_of() { events | sed -n "s/.*Received $1 signal with UniqueId \(i-[0-9a-f]*\).*/\1/p" | head -n 1; }

activities() {
    aws autoscaling describe-scaling-activities --auto-scaling-group-name "$group" --output text \
        --query 'Activities[].[Description,StatusCode,StatusMessage]'
}

in_service() {
    aws autoscaling describe-auto-scaling-instances --instance-ids "$1" --output text \
        --query 'AutoScalingInstances[].LifecycleState' | grep -qx InService
}

# A hook that times out also abandons the instance, but then the activity does not name a result.
abandoned() { activities | grep -F "$1" | grep -q 'ABANDON Result'; }

eventually() {
    for _ in $(seq 24); do
        if "$@"; then return; fi
        sleep 5
    done
    activities >&2
    return 1
}

clean_up() {
    code=$?
    set +e
    [ "$code" = 0 ] || events >&2
    echo "deleting the stack and the bucket $name"
    aws cloudformation delete-stack --stack-name "$name" &&
        aws cloudformation wait stack-delete-complete --stack-name "$name" || left="the stack"
    aws s3 rb --force "s3://$name" || left="${left:+$left and }the bucket"
    rm -f "$failing"
    [ -z "$left" ] || fail "could not delete $left $name: do it by hand"
    [ "$code" != 0 ] || echo PASSED
    exit "$code"
}

aws s3 mb "s3://$name"
left="" failing=$(mktemp)
trap clean_up EXIT
trap 'exit 1' HUP INT TERM

echo "1. a good launch"
sh "$here/deploy.sh" "$name" "$name" "$here/config.yaml" Size=1 "$@" || fail "the stack was not created"
group=$(stack "Outputs[?OutputKey=='GroupName'].OutputValue")
good=$(sender_of SUCCESS)
[ -n "$good" ] || fail "the stack heard no SUCCESS"
eventually in_service "$good" || fail "$good did not enter service"

echo "2. a failing launch, in a rolling update"
echo 'steps: [{name: fails on purpose, run: exit 3}]' >"$failing"
if sh "$here/deploy.sh" "$name" "$name" "$failing" Size=1 "$@"; then fail "the stack took a failing config"; fi
bad=$(sender_of FAILURE)
[ -n "$bad" ] || fail "the stack heard no FAILURE"
eventually abandoned "$bad" || fail "the hook heard no ABANDON from $bad"
aws cloudformation wait stack-rollback-complete --stack-name "$name" || fail "the stack did not roll back"
