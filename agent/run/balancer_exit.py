"""Takes a Spot instance out of its group's load balancers, and waits while they finish its open requests."""

from __future__ import annotations

import contextlib
from typing import Callable, TypeVar

from agent.aws.instance import read_spot_action
from agent.backoff import attempts, first_answer
from agent.deadline import Deadline
from agent.errors import AgentError, Denied, Missing
from agent.logs import log
from agent.promise import bounds, drain
from agent.promise.group_description import Balancer, Health
from agent.signals.discovery import Discovery
from agent.state.run import Run
from agent.state.warning import warn

LEAVING_SECONDS = 10  # This is for all the calls that take the instance out, as the notice does not wait for AWS.

T = TypeVar("T")


class BalancerExit:
    def __init__(self, run: Run, discovery: Discovery) -> None:
        self._run = run
        self._machine = run.machine
        self._discovery = discovery

    def leave_all(self, run_deadline: Deadline, *, seconds_for_requests: float) -> None:
        """What goes wrong is only a warning, as the drain's steps must still run."""
        requests_deadline = run_deadline.at_most(seconds_for_requests)
        deadline = run_deadline.at_most(LEAVING_SECONDS)
        draining = []
        for balancer in self._balancers_to_leave(deadline):
            try:
                is_draining = self._leave(balancer, deadline)
            except Missing:
                continue
            except AgentError as error:
                self._warn(f"the instance could not leave {balancer}", error)
                continue
            if is_draining:
                draining.append(balancer)

        for balancer in draining:
            self._wait_until_drained(balancer, requests_deadline)

    def _balancers_to_leave(self, deadline: Deadline) -> tuple[Balancer, ...]:
        """An instance that is only stopped or hibernated stays registered: nothing would register it again."""
        is_in_group = self._run.record.target != ""
        if not is_in_group:
            return ()

        imds = self._discovery.aws.imds
        try:
            spot_action = self._with_retries(lambda one_try: read_spot_action(imds, one_try), deadline)
            if spot_action != "terminate":
                return ()
            group = self._with_retries(self._discovery.describe_group, deadline)
        except AgentError as error:
            self._warn("the instance could not leave its group's load balancers, if it has any", error)
            return ()
        return group.balancers if group else ()

    def _leave(self, balancer: Balancer, deadline: Deadline) -> bool:
        """Tell whether the balancer is now draining the instance."""
        balancers = self._discovery.balancers
        instance_id = self._discovery.instance_id(deadline)
        targets = self._with_retries(lambda one_try: balancers.targets(balancer, one_try), deadline)
        if not any(target.id == instance_id for target in targets):
            return False
        if drain.is_last_healthy(targets, instance_id):
            self._warn(f"the instance stayed in {balancer}, as it is the last healthy target")
            return False

        self._with_retries(lambda one_try: balancers.deregister(balancer, instance_id, one_try), deadline)
        self._run.note_left_balancer()
        log.info("left_balancer", balancer=str(balancer))
        return True

    def _wait_until_drained(self, balancer: Balancer, deadline: Deadline) -> None:
        for _ in attempts(deadline, first=1, longest=bounds.POLL, jitter=self._machine.jitter):
            with contextlib.suppress(AgentError):
                instance_id = self._discovery.instance_id(deadline)
                targets = self._discovery.balancers.targets(balancer, deadline.at_most(bounds.CALL))
                # For a moment after the call, the balancer may still list the instance as it was.
                own = [target for target in targets if target.id == instance_id]
                if all(target.health is Health.UNREGISTERED for target in own):
                    return

    def _with_retries(self, call: Callable[[Deadline], T], deadline: Deadline) -> T:
        """Repeat a call whose failure may pass. Each try gets a part of the time, so one that hangs is not the last."""
        return first_answer(
            lambda: call(deadline.at_most(LEAVING_SECONDS / 2)),
            deadline,
            first=0.2,
            longest=2,
            jitter=self._machine.jitter,
        )

    def _warn(self, what: str, error: AgentError | None = None) -> None:
        warning = what
        if error:
            warning += f": {error.message}"
        if isinstance(error, Denied):
            warning += "; `bootstrap-agent policy` prints what the role needs"
        warn(self._run, "balancer_warning", warning)
