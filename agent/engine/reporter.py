"""Shows which steps are running: on the terminal, in the unit's status line, and in `status`."""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Sequence

from agent.durations import show_duration
from agent.engine.execution import Execution
from agent.host import systemd
from agent.host.durable import write_file
from agent.logs import console
from agent.promise.record import PENDING
from agent.redaction import SECRETS
from agent.state.run import Run
from agent.state.view import publish

REPORT_SECONDS = 0.25
# status.json is written this often even with no change: a write can be skipped, or come just before a step's start.
REFRESH_SECONDS = 5
# Rewriting a long status.json must stay a small share of the time, so this many times its cost passes between writes.
PUBLISH_SPACING = 20


class Reporter:
    def __init__(self, run: Run, step_count: int) -> None:
        self._run = run
        self._step_count = step_count
        self._next_report = 0.0
        self._next_publish = 0.0
        self._published_at = 0.0
        self._has_unpublished_change = True

    def note_change(self) -> None:
        """A step has started or ended."""
        self._has_unpublished_change = True

    def report(self, running: Sequence[Execution]) -> None:
        now = time.monotonic()
        if now < self._next_report:
            return
        self._next_report = now + REPORT_SECONDS

        progress = _progress_of(running)
        line = self._status_line(running, progress)
        console.show_live(line)
        systemd.show_status(line)
        with contextlib.suppress(OSError):
            write_file(self._run.store.progress_path, json.dumps(progress).encode(), sync=False)

        is_change_due = self._has_unpublished_change and now >= self._next_publish
        is_refresh_due = now >= self._published_at + REFRESH_SECONDS
        if is_change_due or is_refresh_due:
            self._publish(running, now)

    def _status_line(self, running: Sequence[Execution], progress: dict[str, str]) -> str:
        elapsed = self._run.elapsed()
        descriptions = {}
        for execution in running:
            name = execution.state.name
            started = execution.state.started or elapsed
            duration = show_duration(int(elapsed - started))
            descriptions[name] = f"{name} {duration} {progress.get(name, '')}".rstrip()

        first_index = min(execution.index for execution in running)
        return f"step {first_index + 1} of {self._step_count}: {', '.join(descriptions.values())}"

    def _publish(self, running: Sequence[Execution], began: float) -> None:
        # The start of a step that is still pending is not in the journal yet, so another write must follow.
        self._has_unpublished_change = any(execution.state.state == PENDING for execution in running)
        publish(self._run.machine, self._run.record)
        self._published_at = time.monotonic()
        self._next_publish = began + PUBLISH_SPACING * (self._published_at - began)


def _progress_of(running: Sequence[Execution]) -> dict[str, str]:
    """What each step says of its own progress, by the step's name."""
    progress = {}
    for execution in running:
        context = execution.context
        if context and context.progress:
            progress[execution.state.name] = SECRETS.mask(context.progress)
    return progress
