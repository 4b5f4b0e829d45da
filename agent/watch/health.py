"""Counts the failures of an instance's health check, in a thread: a slow check must not delay a Spot notice."""

from __future__ import annotations

from typing import Any, Callable

from agent.errors import Stopped
from agent.logs import log
from agent.promise.health import Count, Start, count_check, launch_seconds
from agent.promise.phases import LAUNCH
from agent.redaction import SECRETS
from agent.run.parts import Parts
from agent.state.health import has_passed_since, keep_count, keep_pass, recall_count, with_renewed_values


class HealthMonitor:
    def __init__(self, parts: Parts, settings: dict[str, Any], start: Start) -> None:
        self.since = start.since
        self.problem = ""  # This is the last check's error, once enough checks have failed in a row.
        self._parts = parts
        self._clock = parts.machine.clock
        self._store = parts.store(LAUNCH)
        self._settings = with_renewed_values(self._store, settings)
        self._running = parts.machine.deadline()
        self._has_ever_passed = start.has_ever_passed or has_passed_since(self._store, start.since)

        saved = recall_count(self._store)
        if saved and saved.since == start.since:
            self._count = saved._replace(limit=self._settings["failures"])
        else:
            self._count = self._first_count(start)

    def start(self, on_problem: Callable[[], None]) -> None:
        self._parts.machine.in_background(lambda: self._keep_checking(on_problem))

    def stop(self) -> None:
        self._running.cancel(Stopped("stopped", "the instance is not in service"))

    def _first_count(self, start: Start) -> Count:
        count = Count(start.since, failures=None, limit=self._settings["failures"])
        if start.has_passed:
            return count._replace(failures=0)
        if not self._has_ever_passed:
            return count
        return count._replace(due_at=self._clock.now() + launch_seconds(self._settings))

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

        if not error and not self._has_ever_passed:
            keep_pass(self._store, self.since)
            self._has_ever_passed = True

        count = count_check(self._count, SECRETS.mask(error), self._clock.now())
        if count != self._count:
            self._note_count(count)
        if count.is_reached:
            self.problem = error

    def _note_count(self, count: Count) -> None:
        self._count = count
        if count.answer:
            log.warning("health_check", failures=count.failures, answer=count.answer)
        else:
            log.info("health_check", failures=count.failures)
        keep_count(self._store, count)
        self._parts.publish()
