"""Counts the failures of an instance's health check, in a thread: a slow check must not delay a Spot notice."""

from __future__ import annotations

from typing import Any, Callable

from agent.errors import Stopped
from agent.logs import log
from agent.promise.life import count_failure
from agent.promise.phases import LAUNCH
from agent.run.parts import Parts


class HealthMonitor:
    """Its count is kept under /run: a restart of the watcher keeps it, and a reboot clears it."""

    def __init__(self, parts: Parts, settings: dict[str, Any], since: int, has_passed: bool) -> None:
        """`since` is the number of the run after which checks count."""
        self._parts, self._store, self._settings, self.since = parts, parts.store(LAUNCH), settings, since
        self._running = parts.machine.deadline()
        self._failures: int | None = 0 if has_passed else None
        saved = self._store.recall("health")
        if isinstance(saved, list) and saved[:1] == [since]:
            self._failures = saved[-1]
        self.complaint = ""  # once there are enough failures in a row

    def start(self, on_complaint: Callable[[], None]) -> None:
        def work() -> None:
            while not self._running.stopped():
                self._check()
                if self.complaint:
                    return on_complaint()
                self._running.sleep(self._settings["every"])
            return None

        self._parts.machine.in_background(work)

    def stop(self) -> None:
        self._running.cancel(Stopped("stopped", "the instance is not in service"))

    def _check(self) -> None:
        answer = self._parts.check_health(self._settings)
        if answer is None or self._running.stopped():
            return
        before, self._failures = self._failures, count_failure(self._failures, bool(answer))
        if self._failures != before:
            report = log.warning if answer else log.info
            report("health_check", failures=self._failures, **({"answer": answer} if answer else {}))
            self._store.remember("health", [self.since, self._failures])
        if (self._failures or 0) >= self._settings["failures"]:
            self.complaint = answer
