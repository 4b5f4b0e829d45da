"""The one retry layer."""

from __future__ import annotations

import random
from typing import Callable, TypeVar

import tenacity

from agent.deadline import Deadline
from agent.errors import Transient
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
        if (
            not quiet and not deadline.stopped() and number & (number - 1) == 0
        ):  # 1, 2, 4, 8: an outage must not flood the log
            log.warning("retrying", attempt=number, error=str(error))

    def pause(seconds: float) -> None:
        deadline.sleep(seconds)
        if deadline.stopped():
            raise last[0]

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(Transient),
        wait=backoff(0.2, longest),
        before_sleep=note,
        sleep=pause,
    )(call)
