"""What comes after the launch: the next phase, whether a failing check counts, and who may remove the instance."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from agent.promise import bounds
from agent.promise.group import GroupState, Target, target_of
from agent.promise.phases import (
    HEALTH,
    LAUNCH,
    LAUNCH_HOOK,
    ON_BOOT,
    ON_SERVICE,
    ON_TERMINATE,
    PHASES,
    RELEASE,
    TERMINATION_HOOK,
)
from agent.promise.record import DELIVERED, FAILED, RUNNING, SUCCEEDED, Record

Records = Mapping[str, Record]  # the latest run of each phase
WITHDRAWN = "withdrawn: "  # begins the detail of a health report that was no longer true when its turn came


class Watch(NamedTuple):
    """What the watcher needs of the config, so that it never has to load it."""

    on_boot: bool = False
    on_service: bool = False
    on_terminate: bool = False
    health: dict[str, Any] | None = None
    group: bool = False  # a hook or a warm pool may call on this instance again

    @property
    def needed(self) -> bool:
        return bool(self.on_terminate or self.health or self.group)


class Notice(NamedTuple):
    """What the watcher knows now."""

    boot: str
    wall: float  # the time of day
    target: str | None = None  # IMDS's word; None while it does not answer
    spot: str = ""  # the time of a Spot interruption, as it was first announced
    open_hook: str = ""  # the kind of a hook of ours that was found open with no run to answer it


class Move(NamedTuple):
    phase: str
    cause: str = ""  # of a drain


def latest(records: Records) -> Record:
    """The last run that moved the instance in or out of service."""
    return max((record for record in records.values() if PHASES[record.phase].hook), key=lambda record: record.number)


def has_moved_on(records: Records, since: Record) -> bool:
    return any(PHASES[record.phase].hook and record.number > since.number for record in records.values())


def next_move(records: Records, watch: Watch, notice: Notice) -> Move | None:
    """It rests on the records and on what is seen now, so a restart of the watcher loses nothing."""
    launch, last, target = records[LAUNCH], latest(records), target_of(notice.target)
    if target is not Target.UNKNOWN and (move := _way_out(last, watch, notice)):
        return move
    is_busy = any(records[phase].state == RUNNING for phase in (last.phase, ON_BOOT) if phase in records)
    if launch.state != SUCCEEDED or is_busy or Target.TERMINATED in (target, target_of(last.target)):
        return None
    booted = records.get(ON_BOOT)
    if watch.on_boot and launch.boot != notice.boot and not (booted and booted.boot == notice.boot):
        return Move(ON_BOOT)
    # Format 1 may also note a stay in the pool on the `on_boot` run that followed it.
    was_pooled = is_pooled(last) or bool(booted and is_pooled(booted) and booted.number > last.number)
    if target is Target.SERVICE and (was_pooled or notice.open_hook == LAUNCH_HOOK):
        return Move(ON_SERVICE)
    return None


def _way_out(last: Record, watch: Watch, notice: Notice) -> Move | None:
    target = target_of(notice.target)
    if _has_entered_service(last, notice):
        if notice.spot and (watch.on_terminate or target is Target.TERMINATED):
            return Move(ON_TERMINATE, "spot")
        if target is Target.TERMINATED:
            return Move(ON_TERMINATE, "scale_in")
        # A launch that is running, or that failed early, may be bound for the pool itself.
        if target is Target.POOL and last.state != RUNNING and (notice.open_hook or not _is_failed_launch(last)):
            return Move(ON_TERMINATE, "warm_pool")
        return None
    # It has drained already, or never served: only the hook is left to answer.
    if last.state == RUNNING:
        return None
    is_answered = PHASES[last.phase].hook == TERMINATION_HOOK and target_of(last.target) is Target.TERMINATED
    if notice.open_hook == TERMINATION_HOOK or (target is Target.TERMINATED and not is_answered):
        return Move(RELEASE)
    return Move(RELEASE) if target is Target.POOL and not is_pooled(last) else None


def spot_notice(records: Records, earlier: str | None, announced: str) -> str:
    """A notice's time may move at each read. It is the same notice until it has gone. `earlier` is None at first."""
    if earlier is None:
        earlier = (latest(records).termination or {}).get("notice", "")
    return announced and (earlier or announced)


def is_pooled(record: Record) -> bool:
    return target_of(record.target) is Target.POOL


def _is_failed_launch(record: Record) -> bool:
    return PHASES[record.phase].hook == LAUNCH_HOOK and record.state == FAILED


def _has_entered_service(last: Record, notice: Notice) -> bool:
    """And has not been drained since."""
    if PHASES[last.phase].hook == LAUNCH_HOOK:
        return not is_pooled(last)
    # A Spot instance that was stopped or hibernated, not terminated, comes back to serve.
    spot = last.termination or {}
    if not spot.get("notice") or last.state == RUNNING or target_of(last.target) in (Target.POOL, Target.TERMINATED):
        return False
    return bool(spot["notice"] != notice.spot and notice.wall > (spot["until"] or 0))


def hook_in_doubt(records: Records, target: Target) -> str:
    """The kind of hook that a move which IMDS never showed would have opened. Not one that a run is answering."""
    last = latest(records)
    kind, answer = (
        {Target.SERVICE: LAUNCH_HOOK, Target.POOL: TERMINATION_HOOK}.get(target, ""),
        last.signal("lifecycle"),
    )
    is_its_own = kind == PHASES[last.phase].hook
    # A failed launch may have left its hook open on purpose.
    if last.state == RUNNING or (is_its_own and ((answer and answer.open) or _is_failed_launch(last))):
        return ""
    return kind


def may_have_been_returned(last: Record) -> bool:
    """It headed for the pool and found no launch hook open, so the wait may be that of a scale-in."""
    answer = last.signal("lifecycle")
    is_unanswered = bool(answer and answer.detail and answer.state != DELIVERED)
    return PHASES[last.phase].hook == LAUNCH_HOOK and is_pooled(last) and is_unanswered


def is_serving(records: Records, notice: Notice) -> bool:
    """Whether a failing health check counts now."""
    last, report = latest(records), records.get(HEALTH)
    if notice.spot or target_of(notice.target) not in (Target.NONE, Target.SERVICE):
        return False
    if records[LAUNCH].state != SUCCEEDED or any(record.state == RUNNING for record in records.values()):
        return False
    if report and report.number > last.number and not _was_dropped(report, notice.boot):
        return False
    if PHASES[last.phase].hook == LAUNCH_HOOK:
        return last.state == SUCCEEDED and not is_pooled(last)
    return _has_entered_service(last, notice) and last.boot != notice.boot


def _was_dropped(report: Record, boot: str) -> bool:
    signal = report.signal("health")
    if not signal or signal.open or report.has_told("health"):
        return False
    return report.began_before(boot) or signal.detail.startswith(WITHDRAWN)


def checks_count_from(records: Records, boot: str, has_codedeploy: bool) -> tuple[int, bool]:
    """The number of the run after which failures count, and whether the check is known to have passed by then."""
    last, report = latest(records), records.get(HEALTH)
    if report and report.number > last.number:
        return report.number, not report.began_before(boot)
    return last.number, last.boot == boot and not has_codedeploy


def count_failure(failures: int | None, has_failed: bool) -> int | None:
    """Failures in a row. None until the check has passed, as the application may still be starting."""
    if not has_failed:
        return 0
    return None if failures is None else failures + 1


def why_withdraw(report: Record, records: Records, notice: Notice, state: GroupState) -> str:
    """Why a health report may no longer remove the instance. Its check must also fail again, at that moment."""
    if report.began_before(notice.boot):  # the shutdown itself may have failed the check
        return "the check failed before a reboot, so it starts afresh"
    in_service = target_of(notice.target) in (Target.NONE, Target.SERVICE) and not notice.spot
    if not in_service or state not in (GroupState.IN_SERVICE, GroupState.UNKNOWN):
        return "the instance is not in service"
    return "the instance has left service since" if has_moved_on(records, report) else ""


def why_not_a_launch(record: Record, pending_time: float | None) -> str:
    """Only a launch that failed may cost the instance; not `run` by hand on a live host."""
    if record.not_a_launch or record.phase != LAUNCH:
        return record.not_a_launch
    age = record.uptime
    # A pendingTime after the run began comes from a later start, or from a clock that was wrong.
    if pending_time and pending_time <= record.started_at + 60:
        age = record.started_at - pending_time
    return "it began over an hour after the instance started" if age > bounds.LAUNCH_AGE else ""


def gate(records: Records, notice: Notice) -> str:
    """What `status --wait` makes of an instance whose launch has succeeded: SUCCEEDED, FAILED or RUNNING."""
    last, served = latest(records), records.get(ON_SERVICE)
    if served and served.state != SUCCEEDED:
        return served.state
    if is_pooled(last):  # it may be on its way into service already, with `on_service` still to begin
        return SUCCEEDED if target_of(notice.target) is Target.POOL else RUNNING
    return SUCCEEDED if _has_entered_service(last, notice) else FAILED
