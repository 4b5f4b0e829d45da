"""A stack, and the calls that signal it and read its resources."""

from __future__ import annotations

import json
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from .policy import authorize
from .replies import denied, invalid, required, result, timestamp
from .request import Request
from .server import Reply

if TYPE_CHECKING:
    from .simulator import SimulatedAws

_WAITING = ("CREATE_IN_PROGRESS", "UPDATE_IN_PROGRESS", "UPDATE_ROLLBACK_IN_PROGRESS")


@dataclass
class Stack:
    name: str
    id: str
    resource: str  # the logical id that the instance belongs to
    status: str
    metadata: dict[str, Any]  # by logical id; naming one here makes it exist
    resource_status: dict[str, str] = field(default_factory=dict)  # by logical id, if not the stack's
    identity_auth: bool = True
    signals: list[str] = field(default_factory=list)
    senders: set[tuple[str, str]] = field(default_factory=set)

    @property
    def resources(self) -> list[str]:
        return sorted({self.resource, *self.metadata, *self.resource_status})

    @property
    def tags(self) -> dict[str, str]:
        return {
            "aws:cloudformation:stack-name": self.name,
            "aws:cloudformation:stack-id": self.id,
            "aws:cloudformation:logical-id": self.resource,
        }


def signal_resource(aws: SimulatedAws, request: Request) -> Reply:
    status, sender = required(request, "Status", "SUCCESS", "FAILURE"), required(request, "UniqueId")
    if len(sender) > 64:
        raise invalid(request, "Value at 'uniqueId' must have length less than or equal to 64")
    stack = _stack(aws, request)
    if stack.status not in _WAITING:  # reported for the two _COMPLETE states, a guess for the others
        raise invalid(request, f"Stack {stack.id} is in {stack.status} state and cannot be signaled")
    resource = _resource(stack, request)
    state = stack.resource_status.get(resource, stack.status)
    if state not in _WAITING:  # a guess
        raise invalid(request, f"Resource {resource} is in {state} state and cannot be signaled")
    if (resource, sender) in stack.senders:  # a guess
        raise invalid(request, f"Signal with ID {sender} for resource {resource} already exists.")
    stack.senders.add((resource, sender))
    stack.signals.append(status)
    aws.timeline.note("cloudformation", f"{status} for {resource} in stack {stack.name}")
    return result(request, {})


def describe_stack_resource(aws: SimulatedAws, request: Request) -> Reply:
    stack = _stack(aws, request)
    resource = _resource(stack, request)
    own_id = aws.group.name if aws.group else aws.instance.id
    own_type = "AWS::AutoScaling::AutoScalingGroup" if aws.group else "AWS::EC2::Instance"
    detail = {
        "StackName": stack.name,
        "StackId": stack.id,
        "LogicalResourceId": resource,
        "PhysicalResourceId": own_id if resource == stack.resource else f"{stack.name}-{resource}",
        "ResourceType": own_type if resource == stack.resource else "AWS::EC2::LaunchTemplate",
        "ResourceStatus": stack.resource_status.get(resource, stack.status),
        # The JSON form gives times as numbers, which is how cfn-init reads them.
        "LastUpdatedTimestamp": time.time() if request.protocol == "query-json" else timestamp(time.time()),
    }
    if stack.metadata.get(resource) is not None:
        detail["Metadata"] = json.dumps(stack.metadata[resource])
    return result(request, {"StackResourceDetail": detail})


def _stack(aws: SimulatedAws, request: Request) -> Stack:
    name = required(request, "StackName")
    stack = aws.stack if aws.stack and name in (aws.stack.name, aws.stack.id) else None
    arn = name if name.startswith("arn:") else aws.instance.arn("cloudformation", f"stack/{name}/*")
    authorize(aws, request, stack.id if stack else arn)
    if stack is None:
        raise invalid(request, f"Stack '{name}' does not exist")  # a guess
    if request.call.auth == "identity" and not (stack.identity_auth and request.caller == aws.instance.id):
        message = f"Instance {request.caller} is not allowed to call {request.call.action} for {name}"
        raise denied(request, message)  # reported
    return stack


def _resource(stack: Stack, request: Request) -> str:
    resource = required(request, "LogicalResourceId")
    if resource not in stack.resources:
        raise invalid(request, f"Resource {resource} does not exist for stack {stack.name}")  # a guess
    return resource
