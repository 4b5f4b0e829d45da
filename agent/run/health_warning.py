"""Warns at the launch of a role that may not see the rest of its group."""

from __future__ import annotations

from agent.errors import AgentError, Denied
from agent.promise import bounds
from agent.promise.health import GROUP_UNSEEN
from agent.promise.phases import LAUNCH
from agent.promise.record import SUCCEEDED
from agent.signals.discovery import Discovery
from agent.state.run import Run
from agent.state.warning import warn


def warn_if_group_is_unseen(run: Run, discovery: Discovery) -> bool:
    """Say, long before it matters, that nothing will limit the health check's removals. Tell whether it did."""
    may_remove = run.request.watch.health and not run.record.report_only and discovery.seems_in_group()
    if run.record.phase != LAUNCH or run.record.state != SUCCEEDED or not may_remove:
        return False
    if discovery.was_throttled:  # Other instances need these calls for their answers.
        return False

    try:
        discovery.group_settings(run.machine.deadline(bounds.CALL))
    except Denied:
        return warn(run, "health_unlimited", GROUP_UNSEEN)
    except AgentError:
        return False  # A health report asks again.
    return False
