"""The health check: whether a failure counts, and whether a report may still remove the instance."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from agent.promise import bounds
from agent.promise.group import GroupState, Target, target_of
from agent.promise.life import Notice, Records, has_moved_on, hook_of, is_pooled, latest
from agent.promise.phases import HEALTH, LAUNCH, LAUNCH_HOOK, REGISTER
from agent.promise.record import RUNNING, SUCCEEDED, UNDELIVERED, UNKNOWN, Record

WITHDRAWN = "withdrawn: "  # This begins the detail of a health report that was no longer true when its turn came.
GROUP_UNSEEN = (
    "the role may not call autoscaling:DescribeAutoScalingGroups, "
    "so a health check that fails on every instance removes them all"
)


class Start(NamedTuple):
    """Where a count of failures begins."""

    since: int  # The number of the run after which failures count.
    has_passed: bool  # The check is known to have passed in this boot.
    has_ever_passed: bool  # It is known to have passed in this period of service, perhaps before a reboot.


class Count(NamedTuple):
    """The checks that have failed in a row, in this boot."""

    since: int
    failures: int | None  # It is None while the application may still be starting.
    limit: int = 0
    answer: str = ""  # What the last check found wrong.
    due_at: float | None = None  # The monotonic time from which failures count even if no check has passed.

    @property
    def is_reached(self) -> bool:
        return self.failures is not None and self.failures >= self.limit


def is_serving(records: Records, notice: Notice) -> bool:
    """Whether a failing health check counts now."""
    last = latest(records)
    if not _is_meant_to_serve(notice):
        return False
    is_busy = any(record.state == RUNNING for record in records.values() if record.phase != REGISTER)
    if records[LAUNCH].state != SUCCEEDED or is_busy:
        return False

    report = _report_since(last, records)
    if report and not _was_dropped(report, notice):
        return False

    return hook_of(last) == LAUNCH_HOOK and last.state == SUCCEEDED and not is_pooled(last)


def checks_count_from(records: Records, boot: str, has_codedeploy: bool) -> Start:
    last = latest(records)
    report = _report_since(last, records)
    if report:
        # A report follows a check that once passed, but after a reboot the application may be starting again.
        return Start(report.number, has_passed=not report.began_before(boot), has_ever_passed=True)

    # The run's last step was the check, unless CodeDeploy brings the application later.
    was_checked = not has_codedeploy
    return Start(last.number, has_passed=was_checked and last.boot == boot, has_ever_passed=was_checked)


def count_check(count: Count, answer: str, now: float) -> Count:
    """Count one check. Its answer is empty if it passed."""
    if not answer:
        return count._replace(failures=0, answer="", due_at=None)
    if count.failures is not None:
        return count._replace(failures=count.failures + 1, answer=answer)

    is_overdue = count.due_at is not None and now >= count.due_at
    return count._replace(failures=1 if is_overdue else None, answer=answer)


def is_failing(count: Count, records: Records) -> bool:
    """Whether the last check failed, and no later run has made that old news."""
    last = latest(records)
    newest = _report_since(last, records) or last
    return bool(count.answer) and count.since == newest.number


def launch_seconds(settings: Mapping[str, Any]) -> float:
    """The time that an application has to start: the launch's deadline. An earlier release did not store it."""
    return float(settings.get("deadline", bounds.DEFAULT_DEADLINE))


def _is_meant_to_serve(notice: Notice) -> bool:
    return not notice.spot and target_of(notice.target) in (Target.NONE, Target.SERVICE)


def _report_since(last: Record, records: Records) -> Record | None:
    """The health report, if one was begun after that run."""
    report = records.get(HEALTH)
    if report and report.number > last.number:
        return report
    return None


def _was_dropped(report: Record, notice: Notice) -> bool:
    """Whether the report ended unsent: because of a reboot, because it was withdrawn, or because its hour ran out."""
    signal = report.signal("health")
    if not signal or signal.open or report.has_told("health"):
        return False
    if report.began_before(notice.boot) or signal.detail.startswith(WITHDRAWN):
        return True

    # Outside a group there is no one to tell, so another report would only end in the same way.
    is_in_group = target_of(notice.target) is Target.SERVICE
    return is_in_group and signal.state in (UNDELIVERED, UNKNOWN)


def why_withdraw(report: Record, records: Records, notice: Notice, state: GroupState) -> str:
    """Why a health report may no longer remove the instance. Its check must also fail again, at that moment."""
    if report.began_before(notice.boot):  # The shutdown itself may have failed the check.
        return "the check failed before a reboot, so it starts afresh"
    if not _is_meant_to_serve(notice) or state not in (GroupState.IN_SERVICE, GroupState.UNKNOWN):
        return "the instance is not in service"
    if has_moved_on(records, report):
        return "the instance has left service since"
    return ""
