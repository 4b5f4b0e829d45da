"""The health check: whether a failure counts, and whether a report may still remove the instance."""

from __future__ import annotations

from agent.promise.group import GroupState, Target, target_of
from agent.promise.life import Notice, Records, has_moved_on, hook_of, is_pooled, latest
from agent.promise.phases import HEALTH, LAUNCH, LAUNCH_HOOK, REGISTER
from agent.promise.record import RUNNING, SUCCEEDED, Record

WITHDRAWN = "withdrawn: "  # This begins the detail of a health report that was no longer true when its turn came.


def is_serving(records: Records, notice: Notice) -> bool:
    """Whether a failing health check counts now."""
    last = latest(records)
    if not _is_meant_to_serve(notice):
        return False
    is_busy = any(record.state == RUNNING for record in records.values() if record.phase != REGISTER)
    if records[LAUNCH].state != SUCCEEDED or is_busy:
        return False

    report = _report_since(last, records)
    if report and not _was_dropped(report, notice.boot):
        return False

    return hook_of(last) == LAUNCH_HOOK and last.state == SUCCEEDED and not is_pooled(last)


def checks_count_from(records: Records, boot: str, has_codedeploy: bool) -> tuple[int, bool]:
    """The number of the run after which failures count, and whether the check is known to have passed by then."""
    last = latest(records)
    report = _report_since(last, records)
    if report:
        # A report follows a check that once passed, but after a reboot the application may be starting again.
        is_from_this_boot = not report.began_before(boot)
        return report.number, is_from_this_boot

    has_passed = last.boot == boot and not has_codedeploy
    return last.number, has_passed


def count_failure(failures: int | None, has_failed: bool) -> int | None:
    """The failures in a row. It is None until the check has passed, as the application may still be starting."""
    if not has_failed:
        return 0
    if failures is None:
        return None
    return failures + 1


def _is_meant_to_serve(notice: Notice) -> bool:
    return not notice.spot and target_of(notice.target) in (Target.NONE, Target.SERVICE)


def _report_since(last: Record, records: Records) -> Record | None:
    """The health report, if one was begun after that run."""
    report = records.get(HEALTH)
    if report and report.number > last.number:
        return report
    return None


def _was_dropped(report: Record, boot: str) -> bool:
    """Whether the report was never sent, because of a reboot or because it was withdrawn."""
    signal = report.signal("health")
    if not signal or signal.open or report.has_told("health"):
        return False
    return report.began_before(boot) or signal.detail.startswith(WITHDRAWN)


def why_withdraw(report: Record, records: Records, notice: Notice, state: GroupState) -> str:
    """Why a health report may no longer remove the instance. Its check must also fail again, at that moment."""
    if report.began_before(notice.boot):  # The shutdown itself may have failed the check.
        return "the check failed before a reboot, so it starts afresh"
    if not _is_meant_to_serve(notice) or state not in (GroupState.IN_SERVICE, GroupState.UNKNOWN):
        return "the instance is not in service"
    if has_moved_on(records, report):
        return "the instance has left service since"
    return ""
