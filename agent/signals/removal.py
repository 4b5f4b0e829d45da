"""Removes a failed instance. Only a false success would be more costly to get wrong."""

from __future__ import annotations

import functools

from agent.deadline import Deadline
from agent.errors import AgentError
from agent.logs import console, log
from agent.promise import bounds
from agent.promise.delivery import Answer
from agent.promise.group import LEAVING, GroupState, state_of
from agent.promise.life import why_not_a_launch
from agent.promise.phases import HEALTH
from agent.promise.record import DELIVERED, NOT_NEEDED, PENDING, Signal
from agent.signals.last_look import LastLook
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
        if record.phase == HEALTH:
            return self._last_look.between_looks() or self._remove_from_group(deadline)
        return self._remove_from_group(deadline)

    @functools.cached_property
    def _last_look(self) -> LastLook:
        return LastLook(self.run, self.discovery, self.surroundings)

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
            return self._remove_sick_instance(state)
        if state not in _PAST_THE_HOOKS and self.is_left_to_codedeploy(deadline):
            # This is tried again later, as a deployment that has no gate succeeds on a broken host.
            return Answer(NOT_NEEDED, "it is left to CodeDeploy's hook, unless it enters service", bounds.DELIVERY)

        return self._mark_unhealthy(state, self.machine.deadline(bounds.CALL))

    def _no_group(self, deadline: Deadline) -> Answer:
        retry_for = bounds.DELIVERY if self.is_group_late(deadline) else bounds.LATE_LISTENER
        return Answer(NOT_NEEDED, "the instance is not in a group", retry_for)

    def _must_hook_go_first(self) -> bool:
        """The hook's last try may have come before the group could be found. If so, it gets time for another."""
        hook = self.run.record.signal("lifecycle")
        if not hook or not hook.open or hook.state == PENDING:
            return False
        return self.seconds_since("group") < bounds.HEAD_START

    def _remove_sick_instance(self, state: GroupState) -> Answer:
        objection = self._last_look.at_instance(state)
        if objection:
            return objection

        # The look and the mark share a deadline, so that no mark is sent once its turn is over.
        deadline = self.machine.deadline(bounds.LOOK_AND_MARK)
        objection = self._last_look.at_group(deadline.at_most(bounds.CALL))
        if objection:
            return objection
        return self._mark_unhealthy(state, deadline)

    def _mark_unhealthy(self, state: GroupState, deadline: Deadline) -> Answer:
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
