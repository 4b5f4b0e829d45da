"""The one retry layer."""

from __future__ import annotations

import random
from typing import Callable, TypeVar

import tenacity

from agent.deadline import Deadline
from agent.errors import Throttled, Transient
from agent.logs import log
from agent.promise import bounds

T = TypeVar("T")


def backoff(first: float, longest: float) -> Callable[[tenacity.RetryCallState], float]:
    return lambda state: bounds.backoff(state.attempt_number, first, longest, random.random())


def retry(call: Callable[[], T], deadline: Deadline, *, longest: float = 10, quiet: bool = False) -> T:
    """Call until no Transient is raised. When time runs out, the last one is what the caller gets."""
    last: list[BaseException] = []

    def note(state: tenacity.RetryCallState) -> None:
        error = state.outcome.exception() if state.outcome else None
        last[:] = [error] if error else []
        number = state.attempt_number
        is_power_of_two = number & (number - 1) == 0  # an outage must not flood the log
        if is_power_of_two and not quiet and not deadline.stopped():
            log.warning("retrying", attempt=number, error=str(error))

    def wait(state: tenacity.RetryCallState) -> float:
        """Throttling is cured only by fewer calls."""
        is_throttled = state.outcome and isinstance(state.outcome.exception(), Throttled)
        return (backoff(1, 2 * longest) if is_throttled else backoff(0.2, longest))(state)

    def pause(seconds: float) -> None:
        deadline.sleep(seconds)
        if deadline.stopped():
            raise last[0]

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(Transient),
        wait=wait,
        before_sleep=note,
        sleep=pause,
    )(call)
