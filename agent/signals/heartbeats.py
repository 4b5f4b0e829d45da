"""Keeps our lifecycle hooks open while a run works. Nothing that goes wrong here disturbs the steps."""

from __future__ import annotations

from typing import Callable

from agent.deadline import Deadline
from agent.errors import AgentError, Transient
from agent.logs import log
from agent.promise import bounds
from agent.promise.phases import LAUNCH_HOOK
from agent.signals.discovery import Discovery
from agent.signals.lifecycle import warn_about_hooks
from agent.state.run import Run


def send_heartbeats(
    run: Run,
    discovery: Discovery,
    kind: str,
    running: Deadline,
    is_configured: Callable[[], bool],
    after_first: Callable[[], None],
) -> None:
    """Until `running` is cancelled. `after_first` is for lookups that must not delay the first heartbeat."""
    misses, has_looked = 0, False
    while not running.stopped() and (listening := run.request.listening).lifecycle:
        is_final = is_configured()  # until then, the config may yet claim another hook
        patterns = listening.hooks if kind == LAUNCH_HOOK else listening.terminate_hooks
        first, longest = 2.0, float(bounds.LONGEST_HEARTBEAT if is_final else bounds.CALL)
        try:
            group = discovery.group(running.at_most(bounds.CALL))
            ours, others = (
                discovery.hooks(kind == LAUNCH_HOOK, patterns, running.at_most(bounds.CALL)) if group else ([], [])
            )
            for hook in ours:
                discovery.heartbeat(hook.name, running.at_most(bounds.CALL))
            if ours:
                first = longest = min(bounds.LONGEST_HEARTBEAT, min(hook.timeout for hook in ours) / 3)
                misses = 0
            elif discovery.seems_in_group():
                longest = bounds.CALL
            if group and is_final and not has_looked:
                has_looked = True
                if kind == LAUNCH_HOOK:
                    warn_about_hooks(run, ours, others)
                after_first()
                if not ours:
                    return
        except AgentError as error:
            report = log.warning if misses == 0 and discovery.seems_in_group() and not running.stopped() else log.debug
            report("heartbeat_failed", error=error.message)
            first, longest = (0.2, bounds.CALL) if isinstance(error, Transient) else (2, 10)
        misses += 1
        running.sleep(bounds.backoff(misses, first, longest, run.machine.jitter()))
