"""Decides whether a stack hears of a success now, or from the `register` phase once the load balancers agree."""

from __future__ import annotations

import contextlib

from agent.deadline import Deadline
from agent.errors import AgentError, Denied, Throttled, Transient
from agent.promise import bounds
from agent.promise.delivery import Answer
from agent.promise.group_description import Balancer
from agent.promise.phases import LAUNCH_HOOK
from agent.promise.record import NOT_NEEDED, PENDING
from agent.signals.discovery import Discovery, is_codedeploys
from agent.signals.listener import Listener, Surroundings
from agent.state.run import Run
from agent.state.warning import warn

_UNASKED = "SUCCESS did not wait for any load balancer"
_RESOURCE_SECONDS = 2  # The rest of the try is kept for the signal or the handover.
_LONGEST_PAUSE_SECONDS = 60


class StackListener(Listener):
    """A listener on whose word a stack may remove the instances that serve."""

    def __init__(self, run: Run, discovery: Discovery, surroundings: Surroundings) -> None:
        super().__init__(run, discovery, surroundings)
        self._is_waiting: bool | None = None  # This says whether a stack may wait, once that has been asked.
        self._asked_at = run.clock.now()  # The group is next asked some time after this, if it throttles.

    def hand_over(self, deadline: Deadline, resource: tuple[str, str] | None = None) -> Answer | None:
        """Return None if this run is to send its own verdict. `resource` is the stack and the logical id to signal."""
        run = self.run
        if not self.succeeded or run.phase.hook != LAUNCH_HOOK:
            return None

        if run.record.balancers is None:
            try:
                balancers = self._balancers_to_await(deadline, resource)
            except AgentError as error:
                return Answer(PENDING, f"cannot tell whether to await a balancer: {error.message}", bounds.DELIVERY)
            # This is stored before it is acted on, or one try could send SUCCESS, and the next one lead to FAILURE.
            run.note_balancers([balancer.id for balancer in balancers])

        if not run.record.balancers:
            return None
        has_begun = self.surroundings.begin_register(run, deadline)
        if not has_begun:
            return Answer(PENDING, "the register phase has not started yet", bounds.DELIVERY)
        return Answer(NOT_NEEDED, "the register phase tells it, once the load balancer has answered")

    def _balancers_to_await(self, deadline: Deadline, resource: tuple[str, str] | None) -> tuple[Balancer, ...]:
        is_in_group = bool(self.run.record.target) or self.discovery.seems_in_group()
        if not self.listening.load_balancer or not is_in_group or self._is_deployment_to_come():
            return ()

        if self.discovery.was_throttled and not self.discovery.has_group_settings:
            if not self._may_be_waiting(resource, deadline):
                return ()
            self._give_way_to_hooks()

        try:
            if not self.discovery.has_group_settings:
                self.aws.await_role(deadline)  # A role that is only late must not pass for one that may not ask.
            group = self.discovery.group_settings(deadline)
        except Denied as error:
            warn(self.run, "balancer_warning", f"{_UNASKED}, as {why_denied(error)}")
            return ()
        except Transient as error:
            if not self._has_no_route(error):
                raise
            warn(self.run, "balancer_warning", f"{_UNASKED}, as Auto Scaling cannot be reached: {error.message}")
            return ()

        if group is None:
            raise Transient("aws_error", "the group does not list this instance yet")
        if not group.balancers or not self._may_be_waiting(resource, deadline):
            return ()
        if "AddToLoadBalancer" in group.suspended:
            warn(self.run, "balancer_warning", f"{_UNASKED}, as the group has suspended AddToLoadBalancer")
            return ()
        if not self.run.machine.is_installed():
            if self.seconds_since("uninstalled") < bounds.UNINSTALLED:  # pip may be replacing it.
                raise Transient("os_error", "the agent's package is not on the disk")
            warn(self.run, "balancer_warning", f"{_UNASKED}, as the agent has been uninstalled")
            return ()
        return group.balancers

    def _give_way_to_hooks(self) -> None:
        """In a large launch, hooks time out for want of a call. So this question is asked more rarely than they are.

        The pause is as long as our own CONTINUE took to get through, as that shows how hard AWS is throttling.
        """
        record = self.run.record
        answer = record.signal("lifecycle")
        pause: float = _LONGEST_PAUSE_SECONDS
        if answer and answer.state != PENDING:
            pause = min(pause, answer.at - record.seconds)

        now = self.run.clock.now()
        if now < self._asked_at + pause:
            raise Throttled("aws_error", "Auto Scaling is throttling, and the hooks' answers come first")
        self._asked_at = now

    def _is_deployment_to_come(self) -> bool:
        if self.listening.codedeploy:
            return True
        hooks = self.discovery.known_hooks() or []
        return any(hook.launch and is_codedeploys(hook.name) for hook in hooks)

    def _has_no_route(self, error: AgentError) -> bool:
        """A private subnet may have a way to CloudFormation and none to Auto Scaling. No wait would mend that."""
        has_been_reached = self.discovery.known_hooks() is not None or self.run.record.has_told("lifecycle")
        if error.code != "unreachable" or has_been_reached:
            return False
        return self.seconds_since("unreachable") >= bounds.NO_ROUTE

    def _may_be_waiting(self, resource: tuple[str, str] | None, deadline: Deadline) -> bool:
        """Most launches are the group's own scaling, for which no stack waits. A fleet of them should not poll."""
        if resource is None or self.listening.wait_handle:
            return True
        if self._is_waiting is None:
            self._is_waiting = True
            with contextlib.suppress(AgentError):
                self._is_waiting = not self.discovery.is_group_at_rest(*resource, deadline.at_most(_RESOURCE_SECONDS))
        return self._is_waiting


def why_denied(error: Denied) -> str:
    """The message of AWS's own refusal begins with the IAM action."""
    if error.code != "access_denied":
        return error.message
    action = error.message.partition(": ")[0]
    return f"the role lacks {action}"
