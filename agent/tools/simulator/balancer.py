"""A load balancer's view of its targets: who is registered, how healthy, and who is draining."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from typing import Callable

from .timeline import Timeline

KINDS = ("application", "network", "classic")
# These are the reasons that each state can have, from TargetHealth in the API reference. The first is the usual one.
# The reason for "unhealthy.draining" is from the Network Load Balancer guide's page on health checks.
REASONS: dict[str, tuple[str | None, ...]] = {
    "healthy": (None,),
    "initial": ("Elb.InitialHealthChecking", "Elb.RegistrationInProgress"),
    "unhealthy": ("Target.FailedHealthChecks", "Target.ResponseCodeMismatch", "Target.Timeout", "Elb.InternalError"),
    "unhealthy.draining": ("Target.FailedHealthChecks",),
    "unused": ("Target.NotInUse", "Target.NotRegistered", "Target.InvalidState", "Target.IpUnusable"),
    "draining": ("Target.DeregistrationInProgress",),
    "unavailable": ("Target.HealthCheckDisabled", "Elb.InternalError"),
}


@dataclass(frozen=True)
class Health:
    """A target's health in a target group's words. A classic balancer's API translates them."""

    state: str
    reason: str | None

    @classmethod
    def of(cls, state: str, reason: str | None = None) -> Health:
        reasons = REASONS[state]
        if reason is not None and reason not in reasons:
            raise ValueError(f"a target that is {state} cannot have the reason {reason}")
        return cls(state, reason or reasons[0])


@dataclass
class _Departure:
    timer: threading.Timer
    when_gone: list[Callable[[], None]]


class Balancer:
    """A target group with the balancer in front of it, or a classic balancer."""

    def __init__(
        self, timeline: Timeline, name: str, arn: str, kind: str, deregistration_delay: float, first_state: str
    ) -> None:
        if kind not in KINDS:
            raise ValueError(f"unknown kind of balancer {kind!r}: choose from {', '.join(KINDS)}")
        self.name = name
        self.arn = arn
        self.kind = kind
        self.deregistration_delay = deregistration_delay
        self.first_state = first_state  # A target is in this state from its registration until `set_health`.
        self.in_use = True  # This is false for a target group to which no balancer sends.
        self.port = 80
        self.tags: dict[str, str] = {}
        self.targets: dict[str, Health] = {}
        self.former_targets: set[str] = set()
        # This is called with a target's id after each change to it, while the simulation's lock is held.
        self.on_change: Callable[[str], object] | None = None
        self._departures: dict[str, _Departure] = {}
        self._timeline = timeline

    @property
    def is_classic(self) -> bool:
        return self.kind == "classic"

    def health_of(self, target: str) -> Health:
        health = self.targets.get(target)
        if health is None:
            return Health.of("unused", "Target.NotRegistered")
        if not self.in_use:
            return Health.of("unused", "Target.NotInUse")
        return health

    def set_health(self, target: str, state: str, reason: str | None = None) -> None:
        """Give the result of the balancer's checks. A target that is not registered becomes so."""
        with self._timeline.lock:
            self.targets[target] = Health.of(state, reason)
            self._changed(target, state)

    def register(self, target: str) -> None:
        with self._timeline.lock:
            is_draining = target in self._departures
            if target in self.targets and not is_draining:
                return
            self._end_departure(target)
            self.set_health(target, self.first_state)

    def deregister(self, target: str, when_gone: Callable[[], None] = lambda: None) -> None:
        with self._timeline.lock:
            if target not in self.targets:
                when_gone()
                return
            if target in self._departures:
                self._departures[target].when_gone.append(when_gone)
                return

            timer = self._timeline.later(self.deregistration_delay, lambda: self.finish_draining(target))
            self._departures[target] = _Departure(timer, [when_gone])
            self.set_health(target, "draining")

    def finish_draining(self, target: str) -> None:
        """End the deregistration delay now."""
        with self._timeline.lock:
            del self.targets[target]
            self.former_targets.add(target)
            self._changed(target, "deregistered")
            self._end_departure(target)

    def _end_departure(self, target: str) -> None:
        departure = self._departures.pop(target, None)
        if departure is None:
            return
        departure.timer.cancel()
        for callback in departure.when_gone:
            callback()

    def _changed(self, target: str, state: str) -> None:
        self._timeline.note("balancer", f"{target} is {state} in {self.name}")
        if self.on_change:
            self.on_change(target)
