"""The agent's other processes: units under systemd, detached processes anywhere else."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time

from agent.deadline import Deadline
from agent.host import process, systemd
from agent.host.layout import Layout
from agent.host.locks import Lock
from agent.state.record import PHASES

# A unit that has not come up by then is passed over for a plain process: its job may be stuck in a queue.
UNIT_START_SECONDS = 5
LOAD_SECONDS = 20


def agent_argv(*arguments: str) -> list[str]:
    isolated = sys.prefix != sys.base_prefix and "PYTHONPATH" not in os.environ
    return [sys.executable, *["-I"] * isolated, "-m", "agent", *arguments]


class Companion:
    """A process of which there is at most one. It shows that it lives by holding its lock."""

    def __init__(self, layout: Layout, name: str, unit: str, *arguments: str) -> None:
        self.lock = Lock(layout.runtime / f"{name}.lock")
        self._ready = layout.runtime / f"{name}.ready"
        self._unit = unit if systemd.manages(layout) else ""
        self._arguments = arguments
        self._child: subprocess.Popen[bytes] | None = None
        self._unit_asked: float | None = None
        self._starts = 0
        self._starting = threading.Lock()

    def ensure(self) -> bool:
        """Start it unless it is there or on its way. Tells whether it is there."""
        with self._starting:
            on_its_way = self._child is not None and self._child.poll() is None
            if self.lock.holder():
                self._unit_asked, self._starts = None, 0
                return True
            if self._unit and self._unit_asked is None:
                asked = systemd.systemctl("start", "--no-block", self._unit, seconds=UNIT_START_SECONDS).status == 0
                self._unit_asked = time.monotonic() if asked else -UNIT_START_SECONDS
            unit_may_come = self._unit_asked is not None and time.monotonic() - self._unit_asked < UNIT_START_SECONDS
            if not (on_its_way or unit_may_come or self.is_hopeless()):
                self._starts += 1
                with contextlib.suppress(OSError):
                    self._child = process.start_detached(agent_argv(*self._arguments), env=_environment())
            return False

    def is_hopeless(self) -> bool:
        """It dies at once each time, as when a step has removed our site-packages."""
        return self._starts >= 3 and (self._child is None or self._child.poll() is not None)

    def wait_until_there(self, *, loaded: bool = False) -> bool:
        patience = Deadline(LOAD_SECONDS)
        while not (self.ensure() and (not loaded or self._is_loaded())):
            if patience.stopped() or self.is_hopeless():
                return False
            time.sleep(0.005)
        return True

    def mark_loaded(self) -> None:
        with contextlib.suppress(OSError):
            self._ready.write_text(str(os.getpid()))

    def stop(self) -> None:
        if holder := self.lock.holder():
            # TERM first, because systemd restarts a unit that was killed outright.
            for number in (signal.SIGTERM, signal.SIGKILL):
                holder.signal(number)
                patience = Deadline(3)
                while holder.alive() and not patience.stopped():
                    time.sleep(0.01)

    def _is_loaded(self) -> bool:
        holder = self.lock.holder()
        try:
            return holder is not None and self._ready.read_text() == str(holder.pid)
        except OSError:
            return False


def guard_of(layout: Layout, phase: str) -> Companion:
    return Companion(layout, f"guard-{phase}", f"bootstrap-agent-guard@{phase}.service", "_guard", phase)


def watcher_of(layout: Layout) -> Companion:
    return Companion(layout, "watcher", systemd.BOOT_UNIT, "resume")


def stop_all(layout: Layout) -> None:
    for companion in (watcher_of(layout), *(guard_of(layout, phase) for phase in PHASES)):
        companion.stop()


def start_runner(phase: str, *, share_output: bool) -> subprocess.Popen[bytes]:
    streams = {"stdout": None, "stderr": None} if share_output else {}
    return process.start_detached(agent_argv("_run", phase), env=_environment(), **streams)


def _environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name != "NOTIFY_SOCKET"}
