"""Which phase comes next: a pure function of the records and of what IMDS says now, so a restart loses nothing."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from agent.state.record import (
    HEALTH,
    LAUNCH,
    LIFE,
    ON_BOOT,
    ON_SERVICE,
    ON_TERMINATE,
    RELEASE,
    RUNNING,
    SUCCEEDED,
    Record,
)
from agent.state.request import Watch


class Notice(NamedTuple):
    target: str = ""  # where the group is taking the instance
    spot: str = ""  # the time of a Spot interruption


class Move(NamedTuple):
    phase: str
    cause: str = ""  # of a drain


def latest(records: Mapping[str, Record]) -> Record:
    return max((record for record in records.values() if record.phase in LIFE), key=lambda record: record.number)


def next_move(records: Mapping[str, Record], watch: Watch, notice: Notice | None, boot: str) -> Move | None:
    """`notice` is None when IMDS does not answer. Then nothing that depends on it happens."""
    launch, last = records[LAUNCH], latest(records)
    if notice and (move := _leaving(last, watch, notice)):
        return move
    if launch.state != SUCCEEDED or any(
        record.state == RUNNING for record in records.values() if record.phase in (*LIFE, ON_BOOT)
    ):
        return None
    booted = records.get(ON_BOOT)
    if _is_ending(last, notice):
        return None
    wanted = watch.on_boot or (watch.group and may_have_missed_pool(last, boot))
    if wanted and launch.boot != boot and not (booted and booted.boot == boot):
        return Move(ON_BOOT)
    was_pooled = last.warmed or (booted and booted.warmed and booted.number > last.number)
    return Move(ON_SERVICE) if notice and notice.target == "InService" and was_pooled else None


def may_have_missed_pool(last: Record, boot: str) -> bool:
    """With no termination hook, a scale-in can stop the instance between two polls. IMDS then shows nothing of it."""
    return not last.warmed and not last.owes and boot not in (last.boot, last.delivery_boot)


def is_serving(records: Mapping[str, Record], notice: Notice | None, boot: str) -> bool:
    """Whether a failing health check counts now."""
    last, reported = latest(records), records.get(HEALTH)
    if not notice or notice.spot or notice.target not in ("", "InService") or records[LAUNCH].state != SUCCEEDED:
        return False
    if any(record.state == RUNNING for record in records.values()):
        return False
    # A report that a reboot overtook is dropped: the shutdown itself may have failed the check.
    if reported and reported.number > last.number and (reported.has_told("health") or not reported.began_before(boot)):
        return False
    if last.phase in (LAUNCH, ON_SERVICE):
        return last.state == SUCCEEDED and not last.warmed
    return _outlived_spot_notice(last, notice) and last.boot != boot


def _leaving(last: Record, watch: Watch, notice: Notice) -> Move | None:
    terminating = notice.target.endswith("Terminated")
    if not last.warmed and (last.phase in (LAUNCH, ON_SERVICE) or _outlived_spot_notice(last, notice)):
        if terminating:
            return Move(ON_TERMINATE, "scale_in")
        if notice.spot and watch.on_terminate:
            return Move(ON_TERMINATE, "spot")
        # A launch that is still running may be bound for the pool, and not know it yet.
        if notice.target.startswith("Warmed:") and last.state == SUCCEEDED:
            return Move(ON_TERMINATE, "warm_pool")
        return None
    # Drained or warmed already: only the hook is left to answer.
    answered = last.phase in (ON_TERMINATE, RELEASE) and (
        last.target.endswith("Terminated") or (not last.warmed and last.has_told("lifecycle"))
    )
    return Move(RELEASE) if terminating and not answered and last.state != RUNNING else None


def _outlived_spot_notice(last: Record, notice: Notice) -> bool:
    """A Spot instance that was stopped or hibernated, not terminated, comes back to serve."""
    noticed = (last.termination or {}).get("notice")
    return bool(noticed) and noticed != notice.spot and last.state != RUNNING and not last.target.endswith("Terminated")


def _is_ending(last: Record, notice: Notice | None) -> bool:
    return last.target.endswith("Terminated") or bool(notice and notice.target.endswith("Terminated"))
