"""Starts each step when those that it waits for have finished, and stops them all at the first failure.

A computed list takes a turn for each item, so that its items start and stop by the rules that written ones do.
"""

from __future__ import annotations

import contextlib
import graphlib
import heapq
import json
import queue
import time
from collections.abc import Sequence
from typing import Callable

from agent.config.plan import Step, prerequisites
from agent.deadline import POLL_SECONDS, Deadline
from agent.durations import show_duration
from agent.engine.execution import Execution, Shared
from agent.errors import Stopped
from agent.host import systemd
from agent.host.durable import write_file
from agent.logs import console
from agent.promise.record import PENDING, SKIPPED, StepState
from agent.promise.verdict import ended_well, is_due
from agent.redaction import SECRETS

MOST_AT_ONCE = 16
# TERM, then KILL, take six seconds. A step that is still there after this is stuck in the kernel.
STUCK_SECONDS = 8
# For status.json, even with no news: a write of it can be skipped, or come just before a step's start is stored.
REFRESH_SECONDS = 5


class Schedule:
    def __init__(
        self, shared: Shared, steps: Sequence[Step], execution_type: type[Execution], publish: Callable[[], None]
    ) -> None:
        self._shared, self._run, self._steps = shared, shared.run, steps
        self._execution_type, self._publish = execution_type, publish
        self._running: dict[int, Execution] = {}
        self._overdue_since: dict[int, float] = {}
        self._results: queue.SimpleQueue[tuple[Execution, StepState | BaseException]] = queue.SimpleQueue()
        self._next_report = self._next_publish = self._published_at = 0.0
        self._unpublished = True
        self.has_failed = any(map(_is_failure, self._run.steps))

    def run(self, indexes: range) -> None:
        waits = prerequisites(self._steps[indexes.start : indexes.stop])
        graph = graphlib.TopologicalSorter({indexes[i]: [indexes[w] for w in some] for i, some in enumerate(waits)})
        graph.prepare()
        ready: list[int] = []
        while graph.is_active():
            for index in graph.get_ready():
                heapq.heappush(ready, index)
            if ready and len(self._running) < MOST_AT_ONCE:
                if not self._start(index := heapq.heappop(ready)):
                    graph.done(index)
                continue
            index = self._next_finished()
            if self._shared.lists.has_more(index) and is_due(self._run.steps[index]):
                heapq.heappush(ready, index)
            else:
                graph.done(index)
        console.show_live("")

    def skip(self, indexes: range, why: str) -> None:
        for index in indexes:
            if is_due(state := self._run.steps[index]):
                self._run.note_step(index, state._replace(state=SKIPPED, detail=why), sync=False)

    def _start(self, index: int) -> bool:
        step, limits = self._steps[index], self._shared.limits
        if not is_due(self._run.steps[index]):
            return False
        deadline = limits.overtime if step.always else limits.deadline
        self.has_failed |= bool(deadline.stopped() or self._run.unstored)
        if deadline.stopped() or (self.has_failed and not step.always):
            # It stays pending in the journal: if the system is going down, the next boot must still run it.
            self._shared.prefetcher.release(step.name)
            return False
        step, progress = self._shared.lists.next_turn(index, step)
        execution = self._execution_type(self._shared, step, progress, Deadline(parent=deadline))
        self._running[index], self._unpublished = execution, True

        def work() -> None:
            try:
                self._results.put((execution, execution.run()))
            except BaseException as error:
                self._results.put((execution, error))

        try:
            self._run.machine.in_background(work)
        except RuntimeError as error:
            self._results.put((execution, execution.fail(error)))
        return True

    def _next_finished(self) -> int:
        while True:
            self._report()
            self._give_up_on_stuck_steps()
            with contextlib.suppress(queue.Empty):
                execution, result = self._results.get(timeout=POLL_SECONDS)
                if self._running.get(execution.index) is execution:  # else it was given up on, and has ended after all
                    break
        index = execution.index
        del self._running[index]
        self._overdue_since.pop(index, None)
        if isinstance(result, BaseException):
            raise result
        self._unpublished = True
        if _is_failure(result) and not self.has_failed:
            self.has_failed = True
            for sibling in self._running.values():
                if not sibling.step.always:
                    sibling.deadline.cancel(Stopped("stopped", f'stopped, as step "{result.name}" failed'))
        return index

    def _give_up_on_stuck_steps(self) -> None:
        for index, execution in self._running.items():
            why = execution.attempt_deadline.stopped()
            if not why:
                self._overdue_since.pop(index, None)
            elif time.monotonic() - self._overdue_since.setdefault(index, time.monotonic()) > STUCK_SECONDS:
                self._results.put((execution, execution.give_up(why)))

    def _report(self) -> None:
        """Show what is running: on the terminal, in the unit's status line and in `status`."""
        now = time.monotonic()
        if now < self._next_report:
            return
        self._next_report = now + 0.25
        running = list(self._running.values())
        progress = {e.state.name: SECRETS.mask(e.context.progress) for e in running if e.context and e.context.progress}
        elapsed = self._run.elapsed()
        spans = {e.state.name: show_duration(int(elapsed - (e.state.started or elapsed))) for e in running}
        line = ", ".join(f"{name} {span} {progress.get(name, '')}".rstrip() for name, span in spans.items())
        position = f"step {min(self._running) + 1} of {len(self._steps)}"
        console.show_live(f"{position}: {line}")
        systemd.show_status(f"{position}: {line}")
        with contextlib.suppress(OSError):
            write_file(self._run.store.progress_path, json.dumps(progress).encode(), sync=False)
        if (self._unpublished and now >= self._next_publish) or now >= self._published_at + REFRESH_SECONDS:
            self._unpublished = any(e.state.state == PENDING for e in running)
            self._publish()
            self._published_at = time.monotonic()
            # Rewriting a long status must stay a small share of the time.
            self._next_publish = now + 20 * (self._published_at - now)


def _is_failure(step: StepState) -> bool:
    if is_due(step):
        return bool(step.item_reason) and not step.ignored
    return not ended_well(step)
