"""The health check of an instance in service."""

from __future__ import annotations

import contextlib
import json
from typing import Any

from agent.deadline import Deadline
from agent.errors import Stopped
from agent.host import process
from agent.host.accounts import find_user
from agent.host.durable import write_file
from agent.host.layout import Layout
from agent.host.scripts import as_argv
from agent.logs import log
from agent.state.rehearsal import Rehearsal
from agent.steps.probe import complaint

REHEARSED_PAUSE_SECONDS = 0.5


class HealthMonitor:
    """Its count is kept under /run: a restart of the watcher keeps it, and a reboot clears it."""

    def __init__(self, layout: Layout, settings: dict[str, Any], service: int, has_passed: bool) -> None:
        """`service` is the number of the run that put the instance in service."""
        self._layout, self._settings, self.service = layout, settings, service
        self._path = layout.runtime / "health.json"
        # Until the check has passed in this boot, the application may still be starting.
        self._failures: int | None = 0 if has_passed else None
        with contextlib.suppress(OSError, ValueError, TypeError):
            saved_service, failures = json.loads(self._path.read_bytes())
            self._failures = failures if saved_service == service else self._failures

    def check(self) -> str:
        """Look once. Returns the complaint if that makes enough failures in a row."""
        answer = self._look()
        before = self._failures
        self._failures = 0 if not answer else None if before is None else before + 1
        if self._failures != before:
            report = log.warning if answer else log.info
            report("health_check", failures=self._failures, **({"answer": answer} if answer else {}))
            with contextlib.suppress(OSError):
                write_file(self._path, json.dumps([self.service, self._failures]).encode(), sync=False)
        return answer if (self._failures or 0) >= self._settings["failures"] else ""

    def pause(self) -> float:
        every: float = self._settings["every"]
        return min(every, REHEARSED_PAUSE_SECONDS) if self._layout.rehearsal else every

    def _look(self) -> str:
        if Rehearsal.of(self._layout).failing_health:
            return "the rehearsal made it fail"
        if self._layout.rehearsal == "show":
            return ""
        deadline = Deadline(self._settings["timeout"], Stopped("timeout", "no answer in time"))

        def run(command: Any) -> int:
            user = find_user(self._settings["as_"]) if self._settings["as_"] else None
            with as_argv(command, user, self._layout) as argv:
                # Its output is dropped: this process does not know the secrets that would have to be masked.
                env = process.environment(user, self._settings["env"])
                return process.run(argv, deadline, lambda _: None, env=env, user=user)

        return complaint(self._settings["check"], deadline, run)
