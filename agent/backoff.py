"""The one loop that asks again, with growing pauses, until an answer is known.

Most calls that fail by raising Transient are repeated by `agent.retry` instead, which chooses its own pauses.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Callable, TypeVar

from agent.deadline import Deadline
from agent.errors import Transient
from agent.promise import bounds

T = TypeVar("T")


def attempts(deadline: Deadline, *, first: float, longest: float, jitter: Callable[[], float]) -> Iterator[int]:
    """Yield 1, 2, 3 and so on, with a pause after each, until the deadline has passed.

    There is always a first attempt. `first` and `longest` are the lengths of the pauses, in seconds.
    """
    for number in itertools.count(1):
        yield number
        deadline.sleep(bounds.backoff(number, first, longest, jitter()))
        if deadline.stopped():
            return


def first_answer(
    call: Callable[[], T], deadline: Deadline, *, first: float, longest: float, jitter: Callable[[], float]
) -> T:
    """Repeat a call while it raises Transient. Once the deadline has passed, the last such error is raised."""
    for _ in attempts(deadline, first=first, longest=longest, jitter=jitter):
        try:
            return call()
        except Transient as error:
            last_error = error
    raise last_error
