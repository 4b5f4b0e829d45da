"""Removes a failed instance. Only a false success would be more costly to get wrong."""

from __future__ import annotations

from agent.aws.instance import read_notice
from agent.deadline import Deadline
from agent.errors import AgentError
from agent.logs import console, log
from agent.promise import bounds
from agent.promise.delivery import Answer
from agent.promise.group import LEAVING, GroupState, state_of
from agent.promise.health import WITHDRAWN, why_withdraw
from agent.promise.life import Notice, why_not_a_launch
from agent.promise.phases import HEALTH
from agent.promise.record import DELIVERED, NOT_NEEDED, PENDING, Signal
from agent.signals.listener import IMDS_GLANCE_SECONDS, Listener

_FIXES = "attach a role with autoscaling:DescribeAutoScalingInstances"
_PAST_THE_HOOKS = (GroupState.IN_SERVICE, GroupState.IN_POOL)
_ALREADY_ABANDONED = Answer(NOT_NEEDED, "the launch was abandoned")


class Removal(Listener):
    target = "health"

    def send(self, deadline: Deadline) -> Answer:
        record = self.run.record
        # `on_failure` is about launches. A health report always marks the instance unhealthy.
        policy = "unhealthy" if record.phase == HEALTH else self.listening.on_failure
        if policy == "keep":
            return Answer(NOT_NEEDED, "on_failure is keep")

        not_a_launch = why_not_a_launch(record, self._pending_time(deadline))
        if not_a_launch:
            return self._spare(f"this run is not a launch: {not_a_launch}")

        if policy == "poweroff":
            return self._power_off()
        return self._remove_from_group(deadline)

    def _pending_time(self, deadline: Deadline) -> float | None:
        """Return when EC2 last started the instance, or None if IMDS does not say."""
        try:
            return self.aws.instance.identity(deadline.at_most(IMDS_GLANCE_SECONDS)).pending_time
        except AgentError:
            return None

    def _spare(self, why: str) -> Answer:
        if self.run.record.has_told("lifecycle"):
            return _ALREADY_ABANDONED

        hook = self.run.record.signal("lifecycle")
        if hook and hook.open:
            return Answer(NOT_NEEDED, f"only its hook can remove the instance, as {why}")
        return Answer(NOT_NEEDED, f"the instance is kept, as {why}")

    def _power_off(self) -> Answer:
        if self.machine.why_no_power:
            log.warning("would_power_off")
            return Answer(NOT_NEEDED, f"would power off, but {self.machine.why_no_power}")

        # This is stored first, or every later start of the instance would power it off again.
        self.run.note_signal(Signal(self.target, DELIVERED, "powered off", open=False))
        self.surroundings.publish(self.run.record)

        log.warning("powering_off")
        console.flush()
        self.machine.change_power("poweroff")
        return Answer(DELIVERED, "powered off")

    def _remove_from_group(self, deadline: Deadline) -> Answer:
        if self.run.record.has_told("lifecycle"):
            return _ALREADY_ABANDONED

        try:
            group = self.discovery.group(deadline)
            if not group:
                return self._no_group(deadline)
        except AgentError as error:
            return self.group_lookup_failed(error, _FIXES, deadline)

        if self._must_hook_go_first():
            return Answer(PENDING, "the group was found late, so its hook goes first", bounds.DELIVERY)

        state = state_of(self.discovery.state(deadline))
        if state in LEAVING:
            return Answer(NOT_NEEDED, "the instance is already being removed")

        if self.run.record.phase == HEALTH:
            objection = self._recheck_health(state)
            if objection:
                return objection
        elif state not in _PAST_THE_HOOKS and self.is_left_to_codedeploy(deadline):
            # This is tried again later, as a deployment that has no gate succeeds on a broken host.
            return Answer(NOT_NEEDED, "it is left to CodeDeploy's hook, unless it enters service", bounds.DELIVERY)

        return self._mark_unhealthy(state)

    def _no_group(self, deadline: Deadline) -> Answer:
        retry_for = bounds.DELIVERY if self.is_group_late(deadline) else bounds.LATE_LISTENER
        return Answer(NOT_NEEDED, "the instance is not in a group", retry_for)

    def _must_hook_go_first(self) -> bool:
        """The hook's last try may have come before the group could be found. If so, it gets time for another."""
        hook = self.run.record.signal("lifecycle")
        if not hook or not hook.open or hook.state == PENDING:
            return False
        return self.seconds_since("group") < bounds.HEAD_START

    def _recheck_health(self, state: GroupState) -> Answer | None:
        """Return an answer that spares the instance, or None if the health report is still true.

        One outage can fail both the check and the call that reports it, and the application may recover first.
        """
        problem = self.surroundings.check_health(self.run.request.watch.health or {})
        if problem is None:
            return Answer(PENDING, "the check could not be made again", bounds.DELIVERY)
        if not problem:  # An empty string means that the check passed.
            return Answer(NOT_NEEDED, f"{WITHDRAWN}the check passes again")

        target, spot = read_notice(self.aws.imds, self.machine.deadline(bounds.CALL), with_spot=True)
        notice = Notice(self.machine.boot_id(), self.machine.wall_time(), target, spot)
        why_withdrawn = why_withdraw(self.run.record, self.surroundings.records(), notice, state)
        if why_withdrawn:
            return Answer(NOT_NEEDED, WITHDRAWN + why_withdrawn)
        return None

    def _mark_unhealthy(self, state: GroupState) -> Answer:
        # The call has a deadline of its own, as a health check may have used up that of the try.
        deadline = self.machine.deadline(bounds.CALL)
        try:
            self.discovery.call(
                "set_instance_health",
                deadline,
                InstanceId=self.discovery.instance_id(deadline),
                HealthStatus="Unhealthy",
                ShouldRespectGracePeriod=False,
            )
        except AgentError as error:
            # A call that is rejected while the instance waits at a hook may be accepted after that wait.
            if error.answer == "ValidationError" and state is not GroupState.IN_SERVICE:
                return Answer(PENDING, error.message, bounds.DELIVERY, refused=True)
            raise
        return Answer(DELIVERED, "marked unhealthy")
