"""What is stored about a run. These are named tuples, as dataclasses would double the start-up time of `status`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from agent.promise import bounds

# The states of a run, of a step and of a signal.
NEVER_RAN = "never_ran"
PENDING = "pending"
RUNNING = "running"
SUCCEEDED = "succeeded"
FAILED = "failed"
SKIPPED = "skipped"

# The further states of a signal.
DELIVERED = "delivered"
NOT_NEEDED = "not_needed"
UNDELIVERED = "undelivered"
UNKNOWN = "unknown"


class Owner(NamedTuple):
    pid: int
    started: str  # This tells it from a later process that got the same pid.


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
    started: float | None = None  # In seconds of the run's own time.
    seconds: float = 0.0
    detail: str = ""
    reason: Reason | None = None
    ignored: bool = False
    # The rest is for an `each` whose list was not written out.
    items_done: tuple[str, ...] = ()
    items_skipped: int = 0
    item_reason: Reason | None = None  # This becomes the step's reason once its last item has ended.

    @property
    def ended(self) -> float:
        return (self.started or 0) + self.seconds


class Signal(NamedTuple):
    target: str
    state: str = PENDING
    detail: str = ""
    open: bool = True  # It is still to be tried, even if the state says that no one was found so far.
    at: float = 0.0  # When it took this state, in seconds of the run's own time.


class Record(NamedTuple):
    phase: str
    number: int  # This gives the order in which the instance's runs began.
    boot: str  # The id of the boot in which it last ran steps.
    owner: Owner
    started_at: float  # By the wall clock.
    uptime: float  # The machine's uptime when the run began.
    origin: float  # The monotonic time, in that boot, at which the run's own time was zero.
    kill_at: float  # The monotonic time after which the owner counts as frozen.
    not_a_launch: str  # Why this run may not remove the instance. It is empty if it may.
    firmware_id: str = ""
    instance_id: str = ""
    config: str = ""
    queued: bool = True  # No runner has taken it up yet.
    handed_over: bool = False  # The process that queued it is not the one that will run it.
    planned: bool = False  # The journal of steps exists.
    boots: int = 1
    target: str = ""  # The Auto Scaling target state that the run answers.
    termination: dict[str, Any] | None = None
    state: str = RUNNING
    reason: Reason | None = None
    seconds: float = 0.0
    signals: tuple[Signal, ...] = ()
    delivery_boot: str = ""
    deliver_until: float = 0.0  # The monotonic time, in the delivery boot, at which the tries end.
    warnings: tuple[str, ...] = ()
    fingerprint: str = ""
    has_codedeploy: bool = False  # CodeDeploy was declared as a listener. The marker is written either way.
    powers_off: bool = False  # The userdata is powering the host off, so no next boot would go on with the run.
    report_only: bool = False  # The verdict is only recorded: nothing may act on it.
    agent_version: str = ""  # The build that last ran its steps.
    deadline: float = bounds.DEFAULT_DEADLINE  # In seconds of the run's own time.
    # The stack hears of this success only once these load balancers agree. It is None until that is decided.
    balancers: Sequence[str] | None = None

    @property
    def owes(self) -> bool:
        """Whether its verdict is yet to be reached, or to be sent."""
        return self.state == RUNNING or any(signal.open for signal in self.signals)

    @property
    def is_silent(self) -> bool:
        """Its verdict goes only to the markers."""
        return [signal.target for signal in self.signals] == ["codedeploy"]

    def began_before(self, boot: str) -> bool:
        return self.boots > 1 or self.boot != boot

    def signal(self, target: str) -> Signal | None:
        for signal in self.signals:
            if signal.target == target:
                return signal
        return None

    def has_told(self, target: str) -> bool:
        return any(signal.target == target and signal.state == DELIVERED for signal in self.signals)
