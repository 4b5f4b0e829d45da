"""How often Auto Scaling is called. A whole account shares one limit, so a fleet can keep itself throttled."""

from __future__ import annotations

from agent.promise import bounds

USUAL_HOOK = 150  # assumed until the hooks have been read: most are longer, and a few are 30 s
SHORT_HOOK = 120  # one below this has no time to spare for the sake of fewer calls


def heartbeat_pause(timeout: float, jitter: float) -> float:
    """From the start of a hook's timer. Half of it or more is left for a heartbeat that has to be tried again."""
    return timeout * ((1 if timeout < SHORT_HOOK else 2) + jitter) / 6


def needs_heartbeats(timeout: float, is_being_answered: bool) -> bool:
    """An answer is the better use of any call that gets through, but it may wait while another listener hangs."""
    return not is_being_answered or timeout < SHORT_HOOK


def throttle_pause(refusals: int, timeout: float | None, jitter: float) -> float:
    """The time with no call, after that many were throttled in a row. A short hook cannot afford a long one."""
    return bounds.backoff(refusals, 1, min(20, max(bounds.CALL, (timeout or USUAL_HOOK) / 15)), jitter)
