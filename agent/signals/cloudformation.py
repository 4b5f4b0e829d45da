"""SignalResource, for a creation policy or a rolling update."""

from __future__ import annotations

import re

from agent.deadline import Deadline
from agent.errors import AgentError
from agent.promise import bounds
from agent.promise.delivery import Answer
from agent.promise.phases import LAUNCH
from agent.promise.record import DELIVERED, NOT_NEEDED, PENDING, UNKNOWN
from agent.signals.listener import Listener, nobody
from agent.state.cfn_signals import sent_during

FIXES = (
    "give the role ec2:DescribeTags, or set InstanceMetadataTags: enabled in the launch template, "
    "or pass --stack and --resource"
)


class CloudFormation(Listener):
    target = "cloudformation"

    def send(self, deadline: Deadline) -> Answer:
        if not self.listening.cloudformation:
            return Answer(NOT_NEEDED, "turned off in the config")
        if why := self.why_withhold_success(deadline):
            return Answer(NOT_NEEDED, why)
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
        if own := self._own_signal(stack, resource, status, deadline):
            return Answer(NOT_NEEDED, f"the userdata's own cfn-signal has logged {own} to {resource}")
        try:
            self.discovery.signal_stack(stack, resource, status, deadline)
        except AgentError as error:
            if error.answer != "ValidationError":
                raise
            if "already exists" not in error.message:  # that is our own signal, whose reply was lost
                return self._refused(error)
        return Answer(DELIVERED, f"{status} to {resource} in stack {stack}")

    def _own_signal(self, stack: str, resource: str, status: str, deadline: Deadline) -> str:
        """What a script has sent, unless ours would be a mere repeat. Under another id it would count twice."""
        instance_id = self.discovery.instance_id(deadline)
        try:
            launch = self.surroundings.records().get(LAUNCH, self.run.record)
            store = self.surroundings.store(LAUNCH)
            by_userdata = sent_during(store, launch, self.run.request, lambda: instance_id)
        except OSError:
            if self.succeeded:
                raise
            # A failure cannot wait until files can be opened again: the instance is about to be removed.
            return ""
        sent = [one for one in by_userdata if one.is_to(stack, resource) and not one.was_refused]
        return next((one.status for one in reversed(sent) if (one.sender, one.status) != (instance_id, status)), "")

    def _refused(self, error: AgentError) -> Answer:
        match = re.search(r"is in ([A-Z_]+) state and cannot be signaled", error.message)
        if not match:
            # The resource may not have begun to wait.
            retry_for = bounds.DELIVERY if self.seconds_since("unknown") < bounds.TOO_EARLY else 0
            return Answer(PENDING, f"{error.message}; check the names and the region", retry_for, refused=True)
        if match[1].endswith("_IN_PROGRESS") and self.seconds_since("busy") < bounds.TOO_EARLY:
            return Answer(PENDING, error.message, bounds.DELIVERY, refused=True)
        return Answer(NOT_NEEDED, "the stack is not waiting")
