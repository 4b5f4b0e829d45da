"""What comes after the launch: the next phase, and who may remove the instance."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from agent.promise import bounds
from agent.promise.group import Target, target_of
from agent.promise.phases import (
    LAUNCH,
    LAUNCH_HOOK,
    ON_BOOT,
    ON_SERVICE,
    ON_TERMINATE,
    PHASES,
    RELEASE,
    TERMINATION_HOOK,
)
from agent.promise.record import DELIVERED, FAILED, PENDING, RUNNING, SUCCEEDED, Reason, Record

Records = Mapping[str, Record]  # The latest run of each phase.
_CLOCK_SKEW = 60  # The seconds by which the host's clock may differ from that of EC2.
_NOTICE_LAPSES = 600  # An instance that still runs this many seconds after a Spot notice was not interrupted.
_OUT_OF_BALANCER = Reason(
    "terminated",
    "the instance left its load balancer at a Spot notice, and EC2 then did not terminate it",
    "let the group replace it, as nothing registers it again",
)


class Watch(NamedTuple):
    """What the watcher needs of the config, so that it never has to load it."""

    on_boot: bool = False
    on_service: bool = False
    on_terminate: bool = False
    health: dict[str, Any] | None = None
    group: bool = False  # A hook or a warm pool may call on this instance again.
    spot: bool = False  # It is a Spot instance in a group, so a notice has to take it out of any load balancer.

    @property
    def needed(self) -> bool:
        return bool(self.on_terminate or self.health or self.group or self.spot)

    @property
    def heeds_spot(self) -> bool:
        return self.on_terminate or self.spot


class Notice(NamedTuple):
    """What the watcher knows now."""

    boot: str
    wall: float  # The time of day.
    target: str | None = None  # IMDS's target state. It is None while IMDS does not answer.
    spot: str = ""  # The time of a Spot interruption, as it was first announced.
    open_hook: str = ""  # The kind of the agent's hook that was found open with no run to answer it.


class Move(NamedTuple):
    """The phase to start."""

    phase: str
    cause: str = ""  # Why a drain is due.


def latest(records: Records) -> Record:
    """The last run that moved the instance in or out of service."""
    return max(_runs_with_hooks(records), key=lambda record: record.number)


def has_moved_on(records: Records, since: Record) -> bool:
    """Whether a later run has moved the instance in or out of service."""
    return any(record.number > since.number for record in _runs_with_hooks(records))


def is_pooled(record: Record) -> bool:
    return target_of(record.target) is Target.POOL


def _runs_with_hooks(records: Records) -> list[Record]:
    return [record for record in records.values() if hook_of(record)]


def hook_of(record: Record) -> str:
    return PHASES[record.phase].hook


def _is_failed_launch(record: Record) -> bool:
    return hook_of(record) == LAUNCH_HOOK and record.state == FAILED


def has_entered_service(last: Record, notice: Notice) -> bool:
    """Whether the instance has entered service, and has not been drained since."""
    if hook_of(last) == LAUNCH_HOOK:
        return not is_pooled(last)

    return _is_back_from_spot_stop(last, notice)


def _has_drained_for_spot(last: Record) -> bool:
    """Whether the last run drained for a Spot notice alone, with no word from the group."""
    spot = last.termination or {}
    if not spot.get("notice") or last.state == RUNNING:
        return False
    return target_of(last.target) not in (Target.POOL, Target.TERMINATED)


def _is_back_from_spot_stop(last: Record, notice: Notice) -> bool:
    """A Spot instance that was stopped or hibernated comes back to serve."""
    if not _has_drained_for_spot(last):
        return False
    spot = last.termination or {}
    is_notice_gone = spot["notice"] != notice.spot
    if not is_notice_gone:
        return False
    interruption_at = spot["until"] or 0
    return last.boot != notice.boot or notice.wall > interruption_at


# The next phase.


def next_move(records: Records, watch: Watch, notice: Notice) -> Move | None:
    """It rests on the records and on what is seen now, so a restart of the watcher loses nothing."""
    last = latest(records)
    if target_of(notice.target) is Target.UNKNOWN:
        way_out = None
    elif has_entered_service(last, notice):
        way_out = _drain(last, watch, notice)
    else:
        way_out = _release(last, notice)
    return way_out or _way_in(records, watch, notice)


def _drain(last: Record, watch: Watch, notice: Notice) -> Move | None:
    """The way out for an instance that is in service."""
    target = target_of(notice.target)
    if notice.spot and (watch.heeds_spot or target is Target.TERMINATED):
        return Move(ON_TERMINATE, "spot")
    if target is Target.TERMINATED:
        return Move(ON_TERMINATE, "scale_in")
    if target is not Target.POOL:
        return None

    # A launch that is running, or that failed early, may be bound for the pool itself.
    if last.state == RUNNING:
        return None
    if _is_failed_launch(last) and not notice.open_hook:
        return None
    return Move(ON_TERMINATE, "warm_pool")


def _release(last: Record, notice: Notice) -> Move | None:
    """The way out for an instance that has drained already, or never served: only the hook is left to answer."""
    if last.state == RUNNING:
        return None
    if notice.open_hook == TERMINATION_HOOK:
        return Move(RELEASE)

    target = target_of(notice.target)
    is_termination_answered = hook_of(last) == TERMINATION_HOOK and target_of(last.target) is Target.TERMINATED
    if target is Target.TERMINATED and not is_termination_answered:
        return Move(RELEASE)
    if target is Target.POOL and not is_pooled(last):
        return Move(RELEASE)
    return None


def _way_in(records: Records, watch: Watch, notice: Notice) -> Move | None:
    """`on_boot` in a new boot, and then `on_service` on leaving a warm pool or after a Spot stop."""
    launch = records[LAUNCH]
    last = latest(records)
    on_boot = records.get(ON_BOOT)
    target = target_of(notice.target)

    is_busy = last.state == RUNNING or (on_boot is not None and _is_at_work(on_boot))
    is_terminating = Target.TERMINATED in (target, target_of(last.target))
    if launch.state != SUCCEEDED or is_busy or is_terminating:
        return None

    has_run_on_boot = on_boot is not None and on_boot.boot == notice.boot
    if watch.on_boot and launch.boot != notice.boot and not has_run_on_boot:
        return Move(ON_BOOT)

    # Format 1 may also note a stay in the pool on the `on_boot` run that followed it.
    booted_in_pool = on_boot is not None and is_pooled(on_boot) and on_boot.number > last.number
    was_pooled = is_pooled(last) or booted_in_pool
    if target is Target.SERVICE and (was_pooled or notice.open_hook == LAUNCH_HOOK):
        return Move(ON_SERVICE)

    is_wanted = target in (Target.SERVICE, Target.NONE) and not notice.spot
    if is_wanted and _is_back_from_spot_stop(last, notice):
        return Move(ON_SERVICE)
    return None


def _is_at_work(on_boot: Record) -> bool:
    """The evidence of a failure gets its first try before the next phase, which may remove the instance."""
    evidence = on_boot.signal("evidence")
    is_evidence_untried = evidence is not None and evidence.state == PENDING and not evidence.detail
    return on_boot.state == RUNNING or is_evidence_untried


def why_refuse_service(records: Records) -> Reason | None:
    """It cannot serve if a Spot notice took it out of a balancer, or `on_boot` has failed since it last moved."""
    termination = latest(records).termination or {}
    if termination.get("left_balancer"):
        return _OUT_OF_BALANCER

    on_boot = records.get(ON_BOOT)
    if not on_boot or not on_boot.reason or has_moved_on(records, on_boot):
        return None

    cause = on_boot.reason
    what = f'on_boot failed at step "{cause.step}"' if cause.step else "on_boot failed"
    return cause._replace(message=f"{what}: {cause.message}", step=None)


def is_marker_outdated(records: Records, notice: Notice) -> bool:
    """Whether the instance may be on its way into service, so that the verdict that counts is still to come."""
    last = latest(records)
    if records[LAUNCH].state != SUCCEEDED or last.state == RUNNING or _is_failed_launch(last):
        return False

    has_booted = last.boot != notice.boot
    if is_pooled(last):
        return has_booted or target_of(notice.target) is Target.SERVICE
    return has_booted and _has_drained_for_spot(last)


def spot_notice(records: Records, earlier: str | None, announced: str) -> str:
    """A notice's time may move at each read. It is the same notice until it has gone. `earlier` is None at first."""
    if earlier is None:
        termination = latest(records).termination or {}
        earlier = termination.get("notice", "")
    if not announced:
        return ""
    return earlier or announced


def has_notice_lapsed(records: Records, announced: str, wall: float) -> bool:
    """If EC2 fails to interrupt an instance, IMDS may go on showing the notice, with its old time."""
    drain = records.get(ON_TERMINATE)
    if not drain or not drain.termination:
        return False
    has_drained_for_it = drain.termination.get("notice") == announced
    return has_drained_for_it and wall > drain.started_at + _NOTICE_LAPSES


# Hooks that open while no one is watching.


def possibly_missed_hook(records: Records, target: Target) -> str:
    """The kind of hook that a move which IMDS never showed would have opened. It is not one that a run is answering."""
    last = latest(records)
    if last.state == RUNNING:
        return ""

    if target is Target.SERVICE:
        kind = LAUNCH_HOOK
    elif target is Target.POOL:
        kind = TERMINATION_HOOK
    else:
        return ""

    if kind == hook_of(last):
        answer = last.signal("lifecycle")
        is_being_answered = answer is not None and answer.open
        if is_being_answered or _is_failed_launch(last):  # A failed launch may have left its hook open on purpose.
            return ""
    return kind


def may_have_been_returned(last: Record) -> bool:
    """Whether the run headed for the pool and found no launch hook open. The wait may then be that of a scale-in."""
    if hook_of(last) != LAUNCH_HOOK or not is_pooled(last):
        return False
    answer = last.signal("lifecycle")
    if answer is None:
        return False
    was_tried = bool(answer.detail)
    return was_tried and answer.state != DELIVERED


# Removal.


def why_not_a_launch(record: Record, pending_time: float | None) -> str:
    """Only a launch that failed may cost the instance. A `run` by hand on a live host may not."""
    if record.not_a_launch:
        return record.not_a_launch
    if record.phase != LAUNCH:  # A later phase may begin at any age of the instance.
        return ""

    age = record.uptime
    # A pendingTime after the run began comes from a later start, or from a clock that was wrong.
    if pending_time and pending_time <= record.started_at + _CLOCK_SKEW:
        age = record.started_at - pending_time
    if age > bounds.LAUNCH_AGE:
        return "it began over an hour after the instance started"
    return ""


# The gate of a deployment.


def gate(records: Records, notice: Notice) -> str:
    """What `status --wait` makes of an instance whose launch has succeeded: SUCCEEDED, FAILED or RUNNING."""
    last = latest(records)
    on_service = records.get(ON_SERVICE)
    if on_service and on_service.state != SUCCEEDED:
        return on_service.state
    if is_pooled(last):  # The instance may be on its way into service already, with `on_service` still to begin.
        return SUCCEEDED if target_of(notice.target) is Target.POOL else RUNNING
    if _is_back_from_spot_stop(last, notice):
        return RUNNING
    return SUCCEEDED if has_entered_service(last, notice) else FAILED
