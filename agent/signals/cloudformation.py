"""SignalResource, for a creation policy or a rolling update."""

from __future__ import annotations

import re

from agent.aws.cloudformation import call_as_instance
from agent.aws.instance import NoCredentials
from agent.deadline import Deadline
from agent.errors import AgentError, Denied
from agent.signals.listener import Answer, Listener, nobody
from agent.state.record import DELIVERED, NOT_NEEDED, PENDING, UNKNOWN

FIXES = (
    "give the role ec2:DescribeTags, or set InstanceMetadataTags: enabled in the launch template, "
    "or pass --stack and --resource"
)
# A resource that has not begun to wait, or a stack between two states, is refused for a while.
TOO_EARLY_SECONDS = 30


class CloudFormation(Listener):
    target = "cloudformation"

    def send(self, deadline: Deadline) -> Answer:
        if not self.listening.cloudformation:
            return Answer(NOT_NEEDED, "turned off in the config")
        if self.succeeded and self.ledger.record.warmed:
            return Answer(NOT_NEEDED, "it is told when the instance leaves the warm pool")
        stack, resource = self.listening.stack, self.listening.resource
        if not (stack and resource):
            try:
                found = self.discovery.stack(deadline)
            except AgentError as error:
                return self.cannot_look(error, FIXES)
            if not found and (stack or resource):
                return nobody("no tag names the stack and the resource: give both")._replace(state=UNKNOWN)
            if not found:
                return nobody("the instance is not in a stack")
            stack, resource = stack or found[0], resource or found[1]
        status = "SUCCESS" if self.succeeded else "FAILURE"
        try:
            self._signal(stack, resource, status, deadline)
        except AgentError as error:
            if error.answer != "ValidationError":
                raise
            if "already exists" not in error.message:  # that is our own signal, whose reply was lost
                return self._refused(error)
        return Answer(DELIVERED, f"{status} to {resource} in stack {stack}")

    def _signal(self, stack: str, resource: str, status: str, deadline: Deadline) -> None:
        unique_id = self.discovery.instance_id(deadline)
        request = {"StackName": stack, "LogicalResourceId": resource, "UniqueId": unique_id, "Status": status}
        try:
            call_as_instance(self.aws, "SignalResource", deadline, **request)
        except AgentError as refusal:
            if not isinstance(refusal, Denied) and refusal.code != "imds_unreachable":
                raise
            try:
                region = self.aws.own_region(deadline)
                self.aws.call("cloudformation", "signal_resource", deadline, region=region, **request)
            except NoCredentials:
                raise refusal from None

    def _refused(self, error: AgentError) -> Answer:
        match = re.search(r"is in ([A-Z_]+) state and cannot be signaled", error.message)
        if not match:
            return Answer(PENDING, f"{error.message}; check the names and the region", TOO_EARLY_SECONDS, True)
        if match[1].endswith("_IN_PROGRESS") and self.seconds_since("busy") < TOO_EARLY_SECONDS:
            return Answer(PENDING, error.message, 2 * TOO_EARLY_SECONDS + self.seconds_since("start"), True)
        return Answer(NOT_NEEDED, "the stack is not waiting")
