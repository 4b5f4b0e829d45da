"""Removes a failed instance. Nothing else in the agent is as costly to get wrong, but a false success."""

from __future__ import annotations

from agent.deadline import Deadline
from agent.errors import AgentError, Transient
from agent.host import systemd
from agent.host.identity import boot_id
from agent.logs import console, log
from agent.signals.listener import DELIVERY_SECONDS, Answer, Listener, nobody
from agent.state.record import DELIVERED, HEALTH, LAUNCH, NOT_NEEDED, PENDING, Record, Signal

LAUNCH_SECONDS = 3600


def why_not_remove(record: Record, pending_time: float | None) -> str:
    """Only a launch that failed may cost the instance."""
    if record.not_a_launch or record.phase != LAUNCH:
        return record.not_a_launch
    # A pendingTime after the run began comes from a later start, or from a clock that was wrong.
    known = pending_time is not None and pending_time <= record.started_at + 60
    age = record.started_at - pending_time if known and pending_time else record.uptime
    return "it began over an hour after the instance started" if age > LAUNCH_SECONDS else ""


class Health(Listener):
    target = "health"

    def send(self, deadline: Deadline) -> Answer:
        if self.ledger.record.phase == HEALTH and self.ledger.record.began_before(boot_id(self.layout)):
            return Answer(NOT_NEEDED, "the check failed before a reboot, so it starts afresh")
        policy = "unhealthy" if self.ledger.record.phase == HEALTH else self.listening.on_failure
        if not policy:
            return Answer(NOT_NEEDED, "the config's on_failure is not known, so the instance is kept")
        if policy == "keep":
            return Answer(NOT_NEEDED, "on_failure is keep")
        if reason := why_not_remove(self.ledger.record, self._pending_time(deadline)):
            return Answer(NOT_NEEDED, f"the instance is kept, as this run is not a launch: {reason}")
        return self._power_off() if policy == "poweroff" else self._mark_unhealthy(deadline)

    def _pending_time(self, deadline: Deadline) -> float | None:
        try:
            return self.aws.instance.identity(deadline.at_most(1)).pending_time
        except AgentError:
            return None

    def _power_off(self) -> Answer:
        if self.layout.moved:
            log.warning("would_power_off")
            return Answer(NOT_NEEDED, "would power off, but BOOTSTRAP_AGENT_ROOT is set")
        # Stored first, or every later start of the instance would power it off again.
        self.ledger.update_signal(Signal(self.target, DELIVERED, "powered off", open=False))
        self.ledger.publish()
        log.warning("powering_off")
        console.flush()
        systemd.change_power("poweroff")
        return Answer(DELIVERED, "powered off")

    def _mark_unhealthy(self, deadline: Deadline) -> Answer:
        if self._abandoned():
            return Answer(NOT_NEEDED, "the launch was abandoned")
        try:
            if not self.discovery.group(deadline):
                return nobody("the instance is not in a group")
        except AgentError as error:
            if isinstance(error, Transient) and self.discovery.seems_in_group():
                raise
            return self.cannot_look(error, "attach a role with autoscaling:DescribeAutoScalingInstances")
        hook = self._hook_signal()
        if hook and hook.open and hook.state != PENDING and self.seconds_since("group") < 10:
            return Answer(PENDING, "the group was found late, so its hook goes first", DELIVERY_SECONDS)
        state = self.discovery.state(deadline)
        if "Terminat" in state or self._abandoned():
            return Answer(NOT_NEEDED, "the instance is already being removed")
        try:
            self.discovery.call(
                "set_instance_health",
                deadline,
                InstanceId=self.discovery.instance_id(deadline),
                HealthStatus="Unhealthy",
                ShouldRespectGracePeriod=False,
            )
        except AgentError as error:
            if error.answer == "ValidationError" and "Pending" in state:  # it may take once the wait is over
                return Answer(PENDING, error.message, DELIVERY_SECONDS, refused=True)
            raise
        return Answer(DELIVERED, "marked unhealthy")

    def _hook_signal(self) -> Signal | None:
        return next((signal for signal in self.ledger.record.signals if signal.target == "lifecycle"), None)

    def _abandoned(self) -> bool:
        return self.ledger.record.has_told("lifecycle")
