"""Removes a failed instance. Nothing else in the agent is as costly to get wrong, but a false success."""

from __future__ import annotations

from agent.aws.instance import read_notice
from agent.deadline import Deadline
from agent.errors import AgentError
from agent.logs import console, log
from agent.promise import bounds
from agent.promise.delivery import Answer
from agent.promise.group import LEAVING, GroupState, state_of
from agent.promise.life import WITHDRAWN, Notice, why_not_a_launch, why_withdraw
from agent.promise.phases import HEALTH
from agent.promise.record import DELIVERED, NOT_NEEDED, PENDING, Signal
from agent.signals.listener import IMDS_GLANCE_SECONDS, Listener, nobody

_PAST_THE_HOOKS = (GroupState.IN_SERVICE, GroupState.IN_POOL)


class Removal(Listener):
    target = "health"

    def send(self, deadline: Deadline) -> Answer:
        record = self.run.record
        policy = "unhealthy" if record.phase == HEALTH else self.listening.on_failure
        if policy == "keep":
            return Answer(NOT_NEEDED, "on_failure is keep")
        if reason := why_not_a_launch(record, self._pending_time(deadline)):
            return self._do_nothing(f"this run is not a launch: {reason}")
        return self._power_off() if policy == "poweroff" else self._mark_unhealthy(deadline)

    def _do_nothing(self, why: str) -> Answer:
        hook = self.run.record.signal("lifecycle")
        if self.run.record.has_told("lifecycle"):
            return Answer(NOT_NEEDED, "the launch was abandoned")
        outcome = "only its hook can remove the instance" if hook and hook.open else "the instance is kept"
        return Answer(NOT_NEEDED, f"{outcome}, as {why}")

    def _pending_time(self, deadline: Deadline) -> float | None:
        try:
            return self.aws.instance.identity(deadline.at_most(IMDS_GLANCE_SECONDS)).pending_time
        except AgentError:
            return None

    def _power_off(self) -> Answer:
        if self.machine.why_no_power:
            log.warning("would_power_off")
            return Answer(NOT_NEEDED, f"would power off, but {self.machine.why_no_power}")
        # Stored first, or every later start of the instance would power it off again.
        self.run.note_signal(Signal(self.target, DELIVERED, "powered off", open=False))
        self.surroundings.publish(self.run.record)
        log.warning("powering_off")
        console.flush()
        self.machine.change_power("poweroff")
        return Answer(DELIVERED, "powered off")

    def _mark_unhealthy(self, deadline: Deadline) -> Answer:
        if self.run.record.has_told("lifecycle"):
            return Answer(NOT_NEEDED, "the launch was abandoned")
        try:
            if not self.discovery.group(deadline):
                is_late = self.discovery.target(deadline) or self.discovery.seems_in_group()
                return nobody("the instance is not in a group")._replace(
                    retry_for=bounds.DELIVERY if is_late else bounds.LOOK_AGAIN
                )
        except AgentError as error:
            fixes = "attach a role with autoscaling:DescribeAutoScalingInstances"
            return self.cannot_find_group(error, fixes, deadline)
        hook = self.run.record.signal("lifecycle")
        if hook and hook.open and hook.state != PENDING and self.seconds_since("group") < bounds.HEAD_START:
            return Answer(PENDING, "the group was found late, so its hook goes first", bounds.DELIVERY)
        state = state_of(self.discovery.state(deadline))
        if state in LEAVING:
            return Answer(NOT_NEEDED, "the instance is already being removed")
        if self.run.record.phase == HEALTH:
            if answer := self._unless_still_failing(state):
                return answer
        elif state not in _PAST_THE_HOOKS and self.is_left_to_codedeploy(deadline):
            # It is asked again, as a deployment that has no gate succeeds on a broken host.
            return Answer(NOT_NEEDED, "it is left to CodeDeploy's hook, unless it enters service", bounds.DELIVERY)
        request = {"HealthStatus": "Unhealthy", "ShouldRespectGracePeriod": False}
        try:  # with time of its own, which the check may have used up
            deadline = self.machine.deadline(bounds.CALL)
            instance_id = self.discovery.instance_id(deadline)
            self.discovery.call("set_instance_health", deadline, InstanceId=instance_id, **request)
        except AgentError as error:
            if error.answer == "ValidationError" and state is not GroupState.IN_SERVICE:  # it may take after the wait
                return Answer(PENDING, error.message, bounds.DELIVERY, refused=True)
            raise
        return Answer(DELIVERED, "marked unhealthy")

    def _unless_still_failing(self, state: GroupState) -> Answer | None:
        """One outage can fail both the check and this call, and the application may recover first."""
        complaint = self.surroundings.check_health(self.run.request.watch.health or {})
        if complaint is None:
            return Answer(PENDING, "the check could not be made again", bounds.DELIVERY)
        if not complaint:
            return Answer(NOT_NEEDED, f"{WITHDRAWN}the check passes again")
        target, spot = read_notice(self.aws.imds, self.machine.deadline(bounds.CALL), with_spot=True)
        notice = Notice(self.machine.boot_id(), self.machine.wall_time(), target, spot)
        why = why_withdraw(self.run.record, self.surroundings.records(), notice, state)
        return Answer(NOT_NEEDED, WITHDRAWN + why) if why else None
