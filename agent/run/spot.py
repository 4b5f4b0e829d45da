"""What a Spot notice means for a drain: the instance leaves its balancers first, and `always` steps get their time."""

from __future__ import annotations

import contextlib
from typing import Callable, TypeVar

from agent.aws.instance import parse_time, read_notice, read_spot_action
from agent.backoff import attempts
from agent.deadline import Deadline
from agent.engine.limits import Limits
from agent.errors import AgentError, Denied, Missing, Transient
from agent.logs import log
from agent.promise import bounds, drain
from agent.promise.group_description import Balancer, Health
from agent.promise.record import RUNNING
from agent.signals.discovery import Discovery
from agent.state.run import Run
from agent.state.warning import warn

_LEAVING_SECONDS = 10  # This is for all the calls that take the instance out, as the notice does not wait for AWS.
_IMDS_SECONDS = 2

T = TypeVar("T")


class SpotNotice:
    def __init__(self, run: Run, discovery: Discovery, limits: Limits) -> None:
        self._run = run
        self._machine = run.machine
        self._discovery = discovery
        self._limits = limits

    def heed(self) -> None:
        """Do what comes before the drain's steps. Nothing that goes wrong here keeps them from running."""
        run = self._run
        termination = run.record.termination or {}
        if not termination.get("notice"):
            with contextlib.suppress(RuntimeError):  # No thread can be started.
                self._machine.in_background(self._watch_for_notice)
            return

        seconds_left = drain.notice_seconds(termination["until"], self._machine.wall_time())
        self._limits.keep_time_for_always(drain.seconds_before_always(seconds_left))

        may_leave = run.request.listening.load_balancer and not run.record.report_only
        if may_leave and not run.record.planned:
            seconds = drain.seconds_for_requests(seconds_left)
            with self._limits.paused(seconds + _LEAVING_SECONDS):
                self._leave_balancers(self._limits.deadline.at_most(seconds))

    def _watch_for_notice(self) -> None:
        """A notice may come in the midst of a scale-in, and no hook delays it."""
        while self._run.record.state == RUNNING:
            with contextlib.suppress(AgentError):
                _, time = read_notice(self._discovery.aws.imds, self._machine.deadline(_IMDS_SECONDS), with_spot=True)
                if time:
                    seconds_left = drain.notice_seconds(parse_time(time), self._machine.wall_time())
                    self._limits.keep_time_for_always(drain.seconds_before_always(seconds_left))
                    return
            self._machine.deadline().sleep(bounds.POLL)

    def _leave_balancers(self, for_requests: Deadline) -> None:
        deadline = self._limits.deadline.at_most(_LEAVING_SECONDS)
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
            self._wait_until_drained(balancer, for_requests)

    def _balancers_to_leave(self, deadline: Deadline) -> tuple[Balancer, ...]:
        """An instance that is only stopped or hibernated stays registered: nothing would register it again."""
        imds = self._discovery.aws.imds
        try:
            is_in_group = self._run.record.target != ""
            if not is_in_group or self._patiently(lambda call: read_spot_action(imds, call), deadline) != "terminate":
                return ()
            group = self._patiently(self._discovery.describe_group, deadline)
        except AgentError as error:
            self._warn("the instance could not leave its group's load balancers, if it has any", error)
            return ()
        return group.balancers if group else ()

    def _leave(self, balancer: Balancer, deadline: Deadline) -> bool:
        """Tell whether the balancer is now draining the instance."""
        balancers = self._discovery.balancers
        instance_id = self._discovery.instance_id(deadline)
        targets = self._patiently(lambda call: balancers.targets(balancer, call), deadline)
        if not any(target.id == instance_id for target in targets):
            return False
        if drain.is_last_healthy(targets, instance_id):
            self._warn(f"the instance stayed in {balancer}, as it is the last healthy target")
            return False

        self._patiently(lambda call: balancers.deregister(balancer, instance_id, call), deadline)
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

    def _patiently(self, call: Callable[[Deadline], T], deadline: Deadline) -> T:
        """Repeat a call whose failure may pass. Each try gets a part of the time, so one that hangs is not the last."""
        for _ in attempts(deadline, first=0.2, longest=2, jitter=self._machine.jitter):
            try:
                return call(deadline.at_most(_LEAVING_SECONDS / 2))
            except Transient as error:
                last_error = error
        raise last_error

    def _warn(self, what: str, error: AgentError | None = None) -> None:
        warning = what
        if error:
            warning += f": {error.message}"
        if isinstance(error, Denied):
            warning += "; `bootstrap-agent policy` prints what the role needs"
        warn(self._run, "balancer_warning", warning)
