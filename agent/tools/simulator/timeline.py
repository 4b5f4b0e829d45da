"""What has happened in the simulation, and what is due to happen."""

from __future__ import annotations

import threading
import time
from dataclasses import dataclass
from typing import Any, Callable


@dataclass
class Call:
    """One request. It is recorded on arrival and filled in as it is handled."""

    time: float  # This is by the wall clock.
    service: str
    action: str
    params: dict[str, Any]
    status: int = 0  # It is 0 when there is no reply, or none yet.
    auth: str = "none"  # This is the caller that the request claimed to be: role, identity, user or none.
    denied: bool = False  # The call was refused for lack of permission.
    error: str | None = None  # This is AWS's error code.
    fault: str | None = None  # This is the kind of the injected fault that hit the call.


@dataclass(frozen=True)
class Event:
    time: float
    listener: str
    text: str


class Timeline:
    def __init__(self) -> None:
        self.events: list[Event] = []
        # This one lock guards all simulated state. It is never held while a socket is read or written.
        self.lock = threading.RLock()
        self._timers: list[threading.Timer] = []

    def note(self, listener: str, text: str) -> None:
        self.events.append(Event(time.time(), listener, text))

    def later(self, seconds: float, action: Callable[[], None]) -> threading.Timer:
        def fire() -> None:
            with self.lock:
                # The timer may have been cancelled while it waited for the lock.
                if not timer.finished.is_set():
                    action()

        timer = threading.Timer(seconds, fire)
        timer.daemon = True
        with self.lock:
            self._timers = [other for other in self._timers if other.is_alive()]
            self._timers.append(timer)
            timer.start()
        return timer

    def stop(self) -> None:
        with self.lock:
            for timer in self._timers:
                timer.cancel()
