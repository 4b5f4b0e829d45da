"""Sends SignalResource, for a creation policy or a rolling update."""

from __future__ import annotations

import re

from agent.deadline import Deadline
from agent.errors import AgentError
from agent.promise import bounds
from agent.promise.delivery import Answer
from agent.promise.phases import LAUNCH
from agent.promise.record import DELIVERED, NOT_NEEDED, PENDING, UNKNOWN
from agent.signals.handover import StackListener
from agent.state.cfn_signals import Sent, sent_during

FIXES = (
    "give the role ec2:DescribeTags, or set InstanceMetadataTags: enabled in the launch template, "
    "or pass --stack and --resource"
)
_WRONG_STATE = re.compile(r"is in (?P<stack_state>[A-Z_]+) state and cannot be signaled")


class CloudFormation(StackListener):
    target = "cloudformation"

    def send(self, deadline: Deadline) -> Answer:
        if not self.listening.cloudformation:
            return Answer(NOT_NEEDED, "turned off in the config")

        why_withheld = self.why_withhold_success(deadline)
        if why_withheld:
            return Answer(NOT_NEEDED, why_withheld)

        stack = self.listening.stack
        resource = self.listening.resource
        if stack and resource:
            return self._signal(stack, resource, deadline)

        try:
            tagged = self.discovery.stack(deadline)
        except AgentError as error:
            return self.lookup_failed(error, FIXES)

        if tagged:
            tagged_stack, tagged_resource = tagged
            return self._signal(stack or tagged_stack, resource or tagged_resource, deadline)

        # The tags may only be late, so both of these answers ask for another try.
        if stack or resource:
            return Answer(UNKNOWN, "no tag names the stack and the resource: give both", bounds.LATE_LISTENER)
        return Answer(NOT_NEEDED, "the instance is not in a stack", bounds.LATE_LISTENER)

    def _signal(self, stack: str, resource: str, deadline: Deadline) -> Answer:
        status = "SUCCESS" if self.succeeded else "FAILURE"
        scripts_status = self._status_sent_by_script(stack, resource, status, deadline)
        if scripts_status:
            return Answer(NOT_NEEDED, f"the userdata's own cfn-signal has logged {scripts_status} to {resource}")

        handed_over = self.hand_over(deadline, (stack, resource))
        if handed_over:
            return handed_over

        try:
            self.discovery.signal_stack(stack, resource, status, deadline)
        except AgentError as error:
            if error.answer != "ValidationError":
                raise
            # A signal that already exists is our own, whose reply was lost.
            if "already exists" not in error.message:
                return self._rejected(error)
        return Answer(DELIVERED, f"{status} to {resource} in stack {stack}")

    def _status_sent_by_script(self, stack: str, resource: str, our_status: str, deadline: Deadline) -> str:
        """Return the status that a script last sent to the resource, or "" if we are free to send ours.

        A signal with our id and status is passed over, as ours merely repeats it. Under another id, both would count.
        """
        instance_id = self.discovery.instance_id(deadline)
        for sent in reversed(self._signals_of_scripts(instance_id)):
            if sent.was_refused or not sent.is_to(stack, resource):
                continue
            is_same_as_ours = sent.sender == instance_id and sent.status == our_status
            if not is_same_as_ours:
                return sent.status
        return ""

    def _signals_of_scripts(self, instance_id: str) -> list[Sent]:
        try:
            launch = self.surroundings.records().get(LAUNCH, self.run.record)
            store = self.surroundings.store(LAUNCH)
            return sent_during(store, launch, self.run.request, lambda: instance_id)
        except OSError:
            if self.succeeded:
                raise
            # A failure cannot wait until files can be opened again: the instance is about to be removed.
            return []

    def _rejected(self, error: AgentError) -> Answer:
        wrong_state = _WRONG_STATE.search(error.message)
        if not wrong_state:
            # The resource may not have begun to wait.
            may_be_early = self.seconds_since("unknown") < bounds.TOO_EARLY
            retry_for = bounds.DELIVERY if may_be_early else 0
            return Answer(PENDING, f"{error.message}; check the names and the region", retry_for, refused=True)

        is_busy = wrong_state["stack_state"].endswith("_IN_PROGRESS")
        if is_busy and self.seconds_since("busy") < bounds.TOO_EARLY:
            return Answer(PENDING, error.message, bounds.DELIVERY, refused=True)
        return Answer(NOT_NEEDED, "the stack is not waiting")
