"""How often Auto Scaling is called. A whole account shares one limit, so a fleet can keep itself throttled."""

from __future__ import annotations

from agent.promise import bounds

USUAL_HOOK = 150  # This timeout is assumed until the hooks have been read: most are longer, and a few are 30 s.
SHORT_HOOK = 120  # A hook with a timeout below this has no time to spare for the sake of fewer calls.
LONGEST_THROTTLE_PAUSE = 20
THROTTLE_PAUSES_PER_HOOK = 15  # At least this many pauses fit in a hook's timeout, unless the hook is very short.


def heartbeat_pause(timeout: float, jitter: float) -> float:
    """The time from the start of a hook's timer to the next heartbeat.

    Half of the timeout or more is left for a heartbeat that has to be tried again.
    """
    sixths = 1 if timeout < SHORT_HOOK else 2
    return timeout * (sixths + jitter) / 6


def needs_heartbeats(timeout: float, is_being_answered: bool) -> bool:
    """An answer is the better use of any call that gets through, but it may wait while another listener hangs."""
    return not is_being_answered or timeout < SHORT_HOOK


def throttle_pause(refusals: int, timeout: float | None, jitter: float) -> float:
    """The time with no call, after that many were throttled in a row. A short hook cannot afford a long one."""
    affordable = (timeout or USUAL_HOOK) / THROTTLE_PAUSES_PER_HOOK
    longest = min(LONGEST_THROTTLE_PAUSE, max(bounds.CALL, affordable))
    return bounds.backoff(refusals, first=1, longest=longest, jitter=jitter)
