"""One deadline, handed down: every wait draws on what is left of it."""

from __future__ import annotations

import math
import time
from typing import Callable

from agent.errors import Stopped

# Waits poll a plain attribute, so that a signal handler can cancel without taking a lock.
POLL_SECONDS = 0.1
_OUT_OF_TIME = Stopped("timeout", "ran out of time")


class Clock:
    """Monotonic time, and the one way to wait."""

    def now(self) -> float:
        return time.monotonic()

    def wait(self, condition: Callable[[], object], seconds: float) -> bool:
        """Until the condition holds, for at most that long. Tells whether it does."""
        began = time.monotonic()
        while not condition():
            waited = time.monotonic() - began
            if waited >= seconds:
                return False
            time.sleep(min(seconds - waited, POLL_SECONDS, 0.002 + waited / 25))  # a short wait ends promptly
        return True


class Deadline:
    def __init__(
        self,
        seconds: float = math.inf,
        why: Stopped | None = None,
        parent: Deadline | None = None,
        clock: Clock = Clock(),  # noqa: B008  (it has no state)
    ) -> None:
        self._parent = parent
        self.clock: Clock = parent.clock if parent else clock
        self._cancelled: Stopped | None = None
        self.reset(seconds, why)

    def reset(self, seconds: float, why: Stopped | None = None) -> None:
        self._at = self.clock.now() + seconds
        self._why = why or _OUT_OF_TIME

    def at_most(self, seconds: float, why: Stopped | None = None) -> Deadline:
        return Deadline(seconds, why, self)

    def cancel(self, why: Stopped) -> None:
        self._cancelled = self._cancelled or why

    def stopped(self) -> Stopped | None:
        """Why the work must end, once it must."""
        outer = self._parent.stopped() if self._parent else None
        return outer or self._cancelled or (self._why if self.clock.now() >= self._at else None)

    def check(self) -> None:
        if why := self.stopped():
            raise Stopped(why.code, why.message, why.hint)

    def remaining(self) -> float:
        own = 0.0 if self._cancelled else max(0.0, self._at - self.clock.now())
        return min(own, self._parent.remaining()) if self._parent else own

    def timeout(self, most: float) -> float:
        """A socket timeout: never zero, which would mean non-blocking."""
        return max(0.05, min(most, self.remaining()))

    def sleep(self, seconds: float) -> None:
        """Sleep, but no longer than the deadline lasts."""
        self.clock.wait(self.stopped, min(seconds, self.remaining()))
