"""The guard and the watcher: units under systemd, detached processes anywhere else."""

from __future__ import annotations

import contextlib
import math
import signal
import threading
from typing import TYPE_CHECKING

from agent.promise import bounds

if TYPE_CHECKING:
    import subprocess

    from agent.host.machine import Machine

# A unit that has not come up by then is passed over for a plain process: its job may be stuck in a queue.
UNIT_START_SECONDS = 5
DISMISSAL = signal.SIGINT  # systemd restarts these units after TERM or KILL, but not after this


class Sidecar:
    """A process of which there is at most one. It shows that it lives by holding its lock."""

    def __init__(self, machine: Machine, name: str, unit: str, *arguments: str) -> None:
        self.lock, self._loaded = machine.lock(name), machine.lock(f"{name}-loaded")
        self._machine, self._clock, self._unit, self._arguments = machine, machine.clock, unit, arguments
        self._child: subprocess.Popen[bytes] | None = None
        self._unit_due: float | None = None
        self._starts = 0
        self._starting = threading.Lock()

    def ensure(self) -> bool:
        """Start it unless it is there or on its way. Tells whether it is there."""
        with self._starting, contextlib.suppress(OSError):  # with no process to spare, a later call may do
            is_on_its_way = self._child is not None and self._child.poll() is None
            if self.lock.holder():
                self._unit_due, self._starts = None, 0
                return True
            now = self._clock.now()
            if self._unit_due is None and self._machine.has_units():
                problem = self._machine.start_unit(self._unit, UNIT_START_SECONDS)
                self._unit_due = None if problem else now + UNIT_START_SECONDS
            if not is_on_its_way and now >= (self._unit_due or now):
                self._starts += 1
                self._child = self._machine.start(*self._arguments)
        return False

    def wait_until_there(self, *, loaded: bool = False) -> bool:
        def is_there() -> bool:
            return bool(self.lock.holder() and (not loaded or self._loaded.holder()))

        def is_hopeless() -> bool:
            """It dies at once each time, as when a step has removed our site-packages."""
            return self._starts >= 3 and (self._child is None or self._child.poll() is not None)

        patience, self._starts = self._machine.deadline(bounds.LOAD), 0
        while not (is_there() or is_hopeless() or patience.stopped()):
            self.ensure()
            self._clock.wait(is_there, 0.5)
        return is_there()

    def become(self) -> bool:
        """Take the lock. A unit that was slow to start may find a plain process there, which nothing would restart."""
        return self.lock.acquire(math.inf if self._machine.is_unit() else 1)

    def mark_loaded(self) -> None:
        with contextlib.suppress(OSError):
            self._loaded.keep()

    def dismiss(self) -> None:
        if holder := self.lock.holder():
            self._machine.signal(holder, DISMISSAL)

    def stop(self) -> None:
        if holder := self.lock.holder():
            for number in (DISMISSAL, signal.SIGKILL):
                self._machine.signal(holder, number)
                self._clock.wait(lambda: not self._machine.is_alive(holder), 3)
