"""What is stored about a run. Named tuples, as dataclasses would double the start-up time of `status`."""

from __future__ import annotations

from typing import Any, NamedTuple

NEVER_RAN, PENDING, RUNNING = "never_ran", "pending", "running"
SUCCEEDED, FAILED, SKIPPED = "succeeded", "failed", "skipped"
DELIVERED, NOT_NEEDED, UNDELIVERED, UNKNOWN = "delivered", "not_needed", "undelivered", "unknown"


class Owner(NamedTuple):
    pid: int
    started: str  # tells it from a later process that got the same pid


class Reason(NamedTuple):
    code: str
    message: str
    hint: str = ""
    step: str | None = None
    where: str = ""


class StepState(NamedTuple):
    name: str
    kind: str
    state: str = PENDING
    attempts: int = 0
    changed: bool = False
    started: float | None = None  # in seconds of the run's own time
    seconds: float = 0.0
    detail: str = ""
    reason: Reason | None = None
    ignored: bool = False
    # The rest is for an `each` whose list was not written out.
    items_done: tuple[str, ...] = ()
    items_skipped: int = 0
    item_reason: Reason | None = None  # becomes the step's reason once its last item has ended

    @property
    def ended(self) -> float:
        return (self.started or 0) + self.seconds


class Signal(NamedTuple):
    target: str
    state: str = PENDING
    detail: str = ""
    open: bool = True  # still to be tried, even if the state says that no one was found so far
    at: float = 0.0  # when it took this state, in seconds of the run's own time


class Record(NamedTuple):
    phase: str
    number: int  # the order in which this instance's runs began
    boot: str  # in which it last ran steps
    owner: Owner
    started_at: float  # by the wall clock
    uptime: float  # when the run began
    origin: float  # the monotonic time, in that boot, at which the run's own time was zero
    kill_at: float  # the monotonic time after which the owner counts as frozen
    not_a_launch: str  # why this run may not remove the instance
    firmware_id: str = ""
    instance_id: str = ""
    config: str = ""
    queued: bool = True  # no runner has taken it up yet
    handed_over: bool = False  # the process that queued it is not the one that will run it
    planned: bool = False  # the journal of steps exists
    boots: int = 1
    target: str = ""  # the Auto Scaling target state that the run answers
    termination: dict[str, Any] | None = None
    state: str = RUNNING
    reason: Reason | None = None
    seconds: float = 0.0
    signals: tuple[Signal, ...] = ()
    delivery_boot: str = ""
    deliver_until: float = 0.0  # monotonic, in that boot
    warnings: tuple[str, ...] = ()
    fingerprint: str = ""
    has_codedeploy: bool = False  # it was declared. The marker is written even so
    powers_off: bool = False  # the userdata is powering the host off, so no next boot would go on with the run

    @property
    def owes(self) -> bool:
        return self.state == RUNNING or any(signal.open for signal in self.signals)

    @property
    def is_silent(self) -> bool:
        """Its verdict goes only to the markers."""
        return [signal.target for signal in self.signals] == ["codedeploy"]

    def began_before(self, boot: str) -> bool:
        return self.boots > 1 or self.boot != boot

    def signal(self, target: str) -> Signal | None:
        return next((signal for signal in self.signals if signal.target == target), None)

    def has_told(self, target: str) -> bool:
        return any(signal.target == target and signal.state == DELIVERED for signal in self.signals)
