"""Gives a run's warnings. This is apart from `Run`, which `status` loads, as the log is slow to import."""

from __future__ import annotations

from typing import TYPE_CHECKING

from agent.logs import log

if TYPE_CHECKING:
    from agent.state.run import Run


def warn(run: Run, event: str, warning: str, **fields: str) -> bool:
    """Keep the warning for `status`, and log it as that event if it is new. Tell whether it is."""
    is_new = run.keep_warning(warning)
    if is_new:
        log.warning(event, **fields, detail=warning)
    return is_new
