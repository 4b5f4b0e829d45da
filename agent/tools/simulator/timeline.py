"""What has happened in the simulation, and what is due to happen."""

from __future__ import annotations

import threading
import time
from dataclasses import dataclass
from typing import Any, Callable


@dataclass
class Call:
    """One request. It is recorded on arrival and filled in as it is handled."""

    time: float  # as time.time()
    service: str
    action: str
    params: dict[str, Any]
    status: int = 0  # 0 when there is no reply, or none yet
    auth: str = "none"  # or role, identity, user: what the request claimed
    denied: bool = False  # refused for lack of permission
    error: str | None = None  # AWS's error code
    fault: str | None = None  # the kind of injected fault that hit it


@dataclass(frozen=True)
class Event:
    time: float
    listener: str
    text: str


class Timeline:
    def __init__(self) -> None:
        self.events: list[Event] = []
        # One lock for all simulated state. It is never held while a socket is read or written.
        self.lock = threading.RLock()
        self._timers: list[threading.Timer] = []

    def note(self, listener: str, text: str) -> None:
        self.events.append(Event(time.time(), listener, text))

    def later(self, seconds: float, action: Callable[[], None]) -> threading.Timer:
        def fire() -> None:
            with self.lock:
                if not timer.finished.is_set():  # it may have been cancelled while waiting for the lock
                    action()

        timer = threading.Timer(seconds, fire)
        timer.daemon = True
        with self.lock:
            self._timers = [*(other for other in self._timers if other.is_alive()), timer]
            timer.start()
        return timer

    def stop(self) -> None:
        with self.lock:
            for timer in self._timers:
                timer.cancel()
