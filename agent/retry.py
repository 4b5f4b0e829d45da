"""The one layer that repeats a call after a transient error."""

from __future__ import annotations

import random
from typing import Callable, TypeVar

import tenacity

from agent.deadline import Deadline
from agent.errors import Throttled, Transient
from agent.logs import log
from agent.promise import bounds

T = TypeVar("T")

_FIRST_PAUSE_SECONDS = 0.2
_FIRST_THROTTLED_PAUSE_SECONDS = 1


def backoff(first: float, longest: float) -> Callable[[tenacity.RetryCallState], float]:
    """Return the agent's growing pauses as a wait strategy for tenacity."""

    def seconds_to_wait(state: tenacity.RetryCallState) -> float:
        return bounds.backoff(state.attempt_number, first, longest, random.random())

    return seconds_to_wait


def retry(call: Callable[[], T], deadline: Deadline, *, longest: float = 10, quiet: bool = False) -> T:
    """Call until no Transient is raised. When time runs out, the last one is what the caller gets."""
    usual_backoff = backoff(_FIRST_PAUSE_SECONDS, longest)
    # Throttling is cured only by fewer calls.
    throttled_backoff = backoff(_FIRST_THROTTLED_PAUSE_SECONDS, 2 * longest)
    last_error: BaseException | None = None

    def seconds_to_wait(state: tenacity.RetryCallState) -> float:
        if isinstance(_error_of(state), Throttled):
            return throttled_backoff(state)
        return usual_backoff(state)

    def note_failure(state: tenacity.RetryCallState) -> None:
        nonlocal last_error
        last_error = _error_of(state)
        if quiet or deadline.stopped():
            return
        # Ever fewer attempts are logged, so that an outage cannot flood the log.
        if _is_power_of_two(state.attempt_number):
            log.warning("retrying", attempt=state.attempt_number, error=str(last_error))

    def sleep(seconds: float) -> None:
        deadline.sleep(seconds)
        if deadline.stopped():
            assert last_error is not None
            raise last_error

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(Transient),
        wait=seconds_to_wait,
        before_sleep=note_failure,
        sleep=sleep,
    )
    return retrying(call)


def _error_of(state: tenacity.RetryCallState) -> BaseException | None:
    return state.outcome.exception() if state.outcome else None


def _is_power_of_two(number: int) -> bool:
    return number & (number - 1) == 0
