"""CloudFormation's API: the calls that signal a stack and read its resources."""

from __future__ import annotations

import json
import time

from .account import Account
from .policy import authorize
from .replies import denied, invalid, required, result, timestamp
from .request import Request
from .resources import Stack
from .server import Reply

_WAITING = ("CREATE_IN_PROGRESS", "UPDATE_IN_PROGRESS", "UPDATE_ROLLBACK_IN_PROGRESS")
_LONGEST_UNIQUE_ID = 64


def signal_resource(aws: Account, request: Request) -> Reply:
    status = required(request, "Status", "SUCCESS", "FAILURE")
    sender = required(request, "UniqueId")
    if len(sender) > _LONGEST_UNIQUE_ID:
        raise invalid(request, f"Value at 'uniqueId' must have length less than or equal to {_LONGEST_UNIQUE_ID}")

    stack = _authorized_stack(aws, request)
    if stack.status not in _WAITING:
        # Reported for the two _COMPLETE states, and a guess for the others.
        raise invalid(request, f"Stack {stack.id} is in {stack.status} state and cannot be signaled")

    # The next two errors are both a guess.
    resource = _named_resource(stack, request)
    state = stack.resource_status.get(resource, stack.status)
    if state not in _WAITING:
        raise invalid(request, f"Resource {resource} is in {state} state and cannot be signaled")
    if (resource, sender) in stack.senders:
        raise invalid(request, f"Signal with ID {sender} for resource {resource} already exists.")

    stack.senders.add((resource, sender))
    stack.signals.append(status)
    aws.timeline.note("cloudformation", f"{status} for {resource} in stack {stack.name}")
    return result(request, {})


def describe_stack_resource(aws: Account, request: Request) -> Reply:
    stack = _authorized_stack(aws, request)
    resource = _named_resource(stack, request)
    if resource != stack.resource:
        physical_id = f"{stack.name}-{resource}"
        resource_type = "AWS::EC2::LaunchTemplate"
    elif aws.group:
        physical_id = aws.group.name
        resource_type = "AWS::AutoScaling::AutoScalingGroup"
    else:
        physical_id = aws.instance.id
        resource_type = "AWS::EC2::Instance"

    now = time.time()
    detail = {
        "StackName": stack.name,
        "StackId": stack.id,
        "LogicalResourceId": resource,
        "PhysicalResourceId": physical_id,
        "ResourceType": resource_type,
        "ResourceStatus": stack.resource_status.get(resource, stack.status),
        # The JSON form gives times as numbers, which is how cfn-init reads them.
        "LastUpdatedTimestamp": now if request.protocol == "query-json" else timestamp(now),
    }
    if stack.metadata.get(resource) is not None:
        detail["Metadata"] = json.dumps(stack.metadata[resource])
    return result(request, {"StackResourceDetail": detail})


def _authorized_stack(aws: Account, request: Request) -> Stack:
    name = required(request, "StackName")
    stack = aws.stack
    if stack is None or name not in (stack.name, stack.id):
        # A caller without permission does not learn that the stack is missing.
        arn = name if name.startswith("arn:") else aws.instance.arn("cloudformation", f"stack/{name}/*")
        authorize(aws, request, arn)
        raise invalid(request, f"Stack '{name}' does not exist")  # A guess.

    authorize(aws, request, stack.id)
    accepts_identity = stack.identity_auth and request.caller == aws.instance.id
    if request.call.auth == "identity" and not accepts_identity:
        message = f"Instance {request.caller} is not allowed to call {request.call.action} for {name}"
        raise denied(request, message)  # Reported.
    return stack


def _named_resource(stack: Stack, request: Request) -> str:
    resource = required(request, "LogicalResourceId")
    if resource not in stack.resources:
        raise invalid(request, f"Resource {resource} does not exist for stack {stack.name}")  # A guess.
    return resource
