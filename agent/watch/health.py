"""Counts the failures of an instance's health check, in a thread: a slow check must not delay a Spot notice."""

from __future__ import annotations

from typing import Any, Callable

from agent.errors import Stopped
from agent.logs import log
from agent.promise.health import count_failure
from agent.promise.phases import LAUNCH
from agent.run.parts import Parts


class HealthMonitor:
    """The count is kept under /run, so a restart of the watcher keeps it and a reboot clears it."""

    def __init__(self, parts: Parts, settings: dict[str, Any], since: int, has_passed: bool) -> None:
        """`since` is the number of the run after which checks count."""
        self.since = since
        self.problem = ""  # This is the last check's error, once enough checks have failed in a row.
        self._parts = parts
        self._store = parts.store(LAUNCH)
        self._settings = settings
        self._running = parts.machine.deadline()

        # The count is None until the check has passed once, as the application may still be starting.
        self._failures: int | None = 0 if has_passed else None
        saved = self._store.recall("health")  # It is a list of `since` and the count.
        if isinstance(saved, list) and saved and saved[0] == since:
            self._failures = saved[-1]

    def start(self, on_problem: Callable[[], None]) -> None:
        self._parts.machine.in_background(lambda: self._keep_checking(on_problem))

    def stop(self) -> None:
        self._running.cancel(Stopped("stopped", "the instance is not in service"))

    def _keep_checking(self, on_problem: Callable[[], None]) -> None:
        while not self._running.stopped():
            self._check()
            if self.problem:
                on_problem()
                return
            self._running.sleep(self._settings["every"])

    def _check(self) -> None:
        error = self._parts.check_health(self._settings)
        # A check that could not be made counts neither way.
        if error is None or self._running.stopped():
            return

        failures = count_failure(self._failures, bool(error))
        if failures != self._failures:
            self._note_count(failures, error)
        if (failures or 0) >= self._settings["failures"]:
            self.problem = error

    def _note_count(self, failures: int | None, error: str) -> None:
        self._failures = failures
        if error:
            log.warning("health_check", failures=failures, answer=error)
        else:
            log.info("health_check", failures=failures)
        self._store.remember("health", [self.since, failures])
