"""What is stored about a run. Named tuples, as dataclasses would double the start-up time of `status`."""

from __future__ import annotations

from typing import Any, NamedTuple

from agent.errors import AgentError
from agent.host.identity import ProcessId

FORMAT = 1

LAUNCH, RERUN = "launch", "rerun"
ON_BOOT, ON_SERVICE, ON_TERMINATE = "on_boot", "on_service", "on_terminate"
RELEASE = "release"  # answers a termination hook when there is nothing left to drain
HEALTH = "health"  # reports a health check that kept failing
# A call of cfn-init takes the first of these that is free: it may be another call's child, so it cannot wait.
CFN_INIT = ("cfn_init", *(f"cfn_init_{number}" for number in range(2, 9)))
PHASES = (LAUNCH, ON_BOOT, ON_SERVICE, ON_TERMINATE, RELEASE, HEALTH, RERUN, *CFN_INIT)
LIFE = (LAUNCH, ON_SERVICE, ON_TERMINATE, RELEASE)  # the phases that move an instance in or out of service

NEVER_RAN, PENDING, RUNNING = "never_ran", "pending", "running"
SUCCEEDED, FAILED, SKIPPED = "succeeded", "failed", "skipped"
DELIVERED, NOT_NEEDED, UNDELIVERED, UNKNOWN = "delivered", "not_needed", "undelivered", "unknown"


class Reason(NamedTuple):
    code: str
    message: str
    hint: str = ""
    step: str | None = None
    where: str = ""

    @classmethod
    def of(cls, error: AgentError, step: str | None = None, where: str = "") -> Reason:
        from agent.redaction import SECRETS
        from agent.terminal import shorten

        # Masked before it is cut, or half of a secret could remain.
        message = shorten(SECRETS.mask(error.message), 500 if step else 4000)
        return cls(error.code, message, SECRETS.mask(error.hint), step, where)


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


class Signal(NamedTuple):
    target: str
    state: str = PENDING
    detail: str = ""
    open: bool = True  # still to be tried, even if the state says that no one was found so far
    at: float = 0.0  # when it took this state, in seconds of the run's own time


class Record(NamedTuple):
    phase: str
    number: int  # the order in which this instance's runs began
    boot: str
    owner: ProcessId
    started_at: float  # by the wall clock
    uptime: float  # when the run began
    origin: float  # the monotonic time, in this boot, at which the run's own time was zero
    kill_at: float  # the monotonic time after which the guard takes the owner for frozen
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

    @property
    def owes(self) -> bool:
        return self.state == RUNNING or any(signal.open for signal in self.signals)

    @property
    def warmed(self) -> bool:
        return self.target.startswith("Warmed:")

    def began_before(self, boot: str) -> bool:
        return self.boots > 1 or self.boot != boot

    def has_told(self, target: str) -> bool:
        return any(signal.target == target and signal.state == DELIVERED for signal in self.signals)


def to_json(value: Any) -> Any:
    if hasattr(value, "_asdict"):
        return {key: to_json(item) for key, item in value._asdict().items()}
    return [to_json(item) for item in value] if isinstance(value, (tuple, list)) else value


def record_from_json(data: dict[str, Any]) -> Record:
    """Raises one of DAMAGE for anything that is not a record."""
    if data.pop("format") != FORMAT or data["state"] not in (RUNNING, SUCCEEDED, FAILED):
        raise ValueError("unknown format")
    record = Record(**data)
    return record._replace(
        owner=ProcessId(**data["owner"]),
        reason=data["reason"] and Reason(**data["reason"]),
        signals=tuple(Signal(**signal) for signal in data["signals"]),
        warnings=tuple(record.warnings),
    )


def step_from_json(data: dict[str, Any]) -> StepState:
    return StepState(**{**data, "reason": data["reason"] and Reason(**data["reason"])})


DAMAGE = (ValueError, TypeError, LookupError, AttributeError, RecursionError)
