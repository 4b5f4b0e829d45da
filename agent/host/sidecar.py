"""Starts and stops the guard and the watcher: units under systemd, and detached processes anywhere else."""

from __future__ import annotations

import contextlib
import math
import signal
import subprocess
import threading
from typing import Protocol

from agent.deadline import Clock, Deadline
from agent.host.locks import Lock
from agent.promise import bounds
from agent.promise.record import Owner

# A unit that has not come up by then is passed over for a plain process: its job may be stuck in a queue.
UNIT_START_SECONDS = 5
# systemd restarts these units after TERM or KILL, but not after this signal.
DISMISSAL = signal.SIGINT
_MOST_FAILED_STARTS = 3
_START_POLL_SECONDS = 0.5
_LOCK_SECONDS = 1
_EXIT_SECONDS = 3


class ProcessControl(Protocol):
    """What a sidecar needs of the Machine that makes it."""

    clock: Clock

    def deadline(self, seconds: float) -> Deadline: ...

    def lock(self, name: str) -> Lock: ...

    def has_units(self) -> bool: ...

    def is_unit(self) -> bool: ...

    def start_unit(self, unit: str, seconds: float) -> str: ...

    def start(self, *arguments: str) -> subprocess.Popen[bytes]: ...

    def is_alive(self, owner: Owner) -> bool: ...

    def signal(self, owner: Owner, number: int) -> None: ...


class Sidecar:
    """A process of which there is at most one. It shows that it lives by holding its lock."""

    def __init__(self, machine: ProcessControl, name: str, unit: str, *arguments: str) -> None:
        self.lock = machine.lock(name)
        self._loaded_lock = machine.lock(f"{name}-loaded")
        self._machine = machine
        self._clock = machine.clock
        self._unit = unit
        self._arguments = arguments

        self._child: subprocess.Popen[bytes] | None = None
        self._unit_due_at: float | None = None
        self._starts = 0
        self._starting = threading.Lock()

    def ensure(self) -> bool:
        """Start the sidecar, unless it is running or on its way. Return whether it is running."""
        # OSError means that there is no process to spare. A later call may succeed.
        with self._starting, contextlib.suppress(OSError):
            has_child = self._has_live_child()
            if self.lock.holder():
                self._unit_due_at = None
                self._starts = 0
                return True

            now = self._clock.now()
            if self._unit_due_at is None and self._machine.has_units():
                problem = self._machine.start_unit(self._unit, UNIT_START_SECONDS)
                if not problem:
                    self._unit_due_at = now + UNIT_START_SECONDS

            is_unit_expected = self._unit_due_at is not None and now < self._unit_due_at
            if not has_child and not is_unit_expected:
                self._starts += 1
                self._child = self._machine.start(*self._arguments)
        return False

    def wait_until_running(self, *, loaded: bool = False) -> bool:
        """Start the sidecar, and wait until it runs or has also `loaded` its modules. Return whether it has."""

        def is_ready() -> bool:
            if not self.lock.holder():
                return False
            return not loaded or self._loaded_lock.holder() is not None

        deadline = self._machine.deadline(bounds.LOAD)
        self._starts = 0
        while not is_ready():
            if self._keeps_dying() or deadline.stopped():
                break
            self.ensure()
            self._clock.wait(is_ready, _START_POLL_SECONDS)
        return is_ready()

    def become(self) -> bool:
        """Make this process the sidecar, by taking the lock. Return whether it got the lock."""
        # A unit that was slow to start may find a plain process in its place.
        # Nothing would restart that process, so the unit waits to succeed it.
        seconds = math.inf if self._machine.is_unit() else _LOCK_SECONDS
        return self.lock.acquire(seconds)

    def mark_loaded(self) -> None:
        with contextlib.suppress(OSError):
            self._loaded_lock.keep()

    def dismiss(self) -> None:
        """Ask the sidecar to leave, without waiting for it."""
        holder = self.lock.holder()
        if holder:
            self._machine.signal(holder, DISMISSAL)

    def stop(self) -> None:
        """Ask the sidecar to leave, and kill it if it does not."""
        holder = self.lock.holder()
        if not holder:
            return

        for number in (DISMISSAL, signal.SIGKILL):
            self._machine.signal(holder, number)
            self._clock.wait(lambda: not self._machine.is_alive(holder), _EXIT_SECONDS)

    def _has_live_child(self) -> bool:
        return self._child is not None and self._child.poll() is None

    def _keeps_dying(self) -> bool:
        """A sidecar dies at once each time when, say, a step has removed the agent's site-packages."""
        return self._starts >= _MOST_FAILED_STARTS and not self._has_live_child()
