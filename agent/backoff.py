"""The one loop that asks again, with growing pauses, until an answer is known.

A call that fails by raising Transient is repeated by `agent.retry` instead.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Callable

from agent.deadline import Deadline
from agent.promise import bounds


def attempts(deadline: Deadline, *, first: float, longest: float, jitter: Callable[[], float]) -> Iterator[int]:
    """Yield 1, 2, 3 and so on, with a pause after each, until the deadline has passed.

    There is always a first attempt. `first` and `longest` are the lengths of the pauses, in seconds.
    """
    for number in itertools.count(1):
        yield number
        deadline.sleep(bounds.backoff(number, first, longest, jitter()))
        if deadline.stopped():
            return
