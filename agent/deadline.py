"""One deadline, handed down: every wait draws on what is left of it."""

from __future__ import annotations

import math
import time
from typing import Callable

from agent.errors import Stopped

# Waits poll a plain attribute, so that a signal handler can cancel without taking a lock.
POLL_SECONDS = 0.1
_FIRST_POLL_SECONDS = 0.002
_POLL_SHARE_OF_WAIT = 0.04
_SHORTEST_SOCKET_TIMEOUT = 0.05
_OUT_OF_TIME = Stopped("timeout", "ran out of time")


class Clock:
    """Monotonic time, and the one way to wait."""

    def now(self) -> float:
        return time.monotonic()

    def wait(self, condition: Callable[[], object], seconds: float) -> bool:
        """Wait until the condition holds, for at most that long. Return whether it holds."""
        began = time.monotonic()
        while not condition():
            waited = time.monotonic() - began
            if waited >= seconds:
                return False

            # The polls are frequent at first, so that a short wait ends promptly.
            interval = min(POLL_SECONDS, _FIRST_POLL_SECONDS + waited * _POLL_SHARE_OF_WAIT)
            time.sleep(min(interval, seconds - waited))
        return True


_SYSTEM_CLOCK = Clock()


class Deadline:
    """Stops when its time has passed, when it is cancelled, or when its parent stops."""

    def __init__(
        self,
        seconds: float = math.inf,
        why: Stopped | None = None,
        parent: Deadline | None = None,
        clock: Clock = _SYSTEM_CLOCK,
    ) -> None:
        self._parent = parent
        self.clock: Clock = parent.clock if parent else clock
        self._cancelled: Stopped | None = None
        self.reset(seconds, why)

    def reset(self, seconds: float, why: Stopped | None = None) -> None:
        self._at = self.clock.now() + seconds
        self._why = why or _OUT_OF_TIME

    def at_most(self, seconds: float, why: Stopped | None = None) -> Deadline:
        return Deadline(seconds, why, parent=self)

    def cancel(self, why: Stopped) -> None:
        if self._cancelled is None:
            self._cancelled = why

    def stopped(self) -> Stopped | None:
        """Return why the work must end, or None while it may go on."""
        if self._parent:
            why = self._parent.stopped()
            if why:
                return why

        if self._cancelled:
            return self._cancelled
        if self.clock.now() >= self._at:
            return self._why
        return None

    def check(self) -> None:
        """Raise Stopped if the work must end."""
        why = self.stopped()
        if why:
            raise Stopped(why.code, why.message, why.hint)

    def remaining(self) -> float:
        if self._cancelled:
            return 0.0

        seconds = max(0.0, self._at - self.clock.now())
        if self._parent:
            return min(seconds, self._parent.remaining())
        return seconds

    def timeout(self, most: float) -> float:
        """Return a timeout for a socket. It is never zero, which would make the socket non-blocking."""
        return max(_SHORTEST_SOCKET_TIMEOUT, min(most, self.remaining()))

    def sleep(self, seconds: float) -> None:
        """Sleep, but no longer than the deadline lasts."""
        self.clock.wait(self.stopped, min(seconds, self.remaining()))
