"""How often Auto Scaling is called. A whole account shares one limit, so a fleet can keep itself throttled."""

from __future__ import annotations

from agent.promise import bounds

USUAL_HOOK = 150  # assumed until the hooks have been read: most are longer, and a few are 30 s


def heartbeat_pause(timeout: float, jitter: float) -> float:
    """From the start of a hook's timer. Half of it or more is left for a heartbeat that has to be tried again."""
    return timeout * (2 + jitter) / 6


def throttle_pause(refusals: int, timeout: float | None, jitter: float) -> float:
    """The time with no call, after that many were throttled in a row. A short hook cannot afford a long one."""
    return bounds.backoff(refusals, 1, min(20, max(bounds.CALL, (timeout or USUAL_HOOK) / 15)), jitter)
