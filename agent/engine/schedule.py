"""Starts each step when those that it waits for have finished, and stops them all at the first failure."""

from __future__ import annotations

import contextlib
import graphlib
import heapq
import json
import queue
import threading
import time
from collections.abc import Sequence

from agent.config.plan import Step, prerequisites
from agent.deadline import POLL_SECONDS, Deadline
from agent.durations import show_duration
from agent.engine.execution import Execution, Workshop
from agent.errors import Stopped
from agent.host import systemd
from agent.host.durable import write_file
from agent.logs import console
from agent.redaction import SECRETS
from agent.state.record import FAILED, PENDING, RUNNING, SKIPPED, Reason, StepState

MOST_AT_ONCE = 16
# TERM, then KILL, take six seconds. A step that is still there after this is stuck in the kernel.
STUCK_SECONDS = 8


class Schedule:
    def __init__(
        self,
        shop: Workshop,
        steps: Sequence[Step],
        states: list[StepState],
        deadline: Deadline,
        overtime: Deadline,
    ) -> None:
        """`overtime` is the deadline of `always` steps."""
        self._shop, self._ledger, self._steps, self.states = shop, shop.ledger, steps, states
        self._deadline, self._overtime = deadline, overtime
        self._running: dict[int, Execution] = {}
        self._overdue_since: dict[int, float] = {}
        self._results: queue.SimpleQueue[tuple[int, StepState | BaseException]] = queue.SimpleQueue()
        self._next_report = self._next_publish = 0.0
        self._unpublished = True
        failed = [state for state in states if state.state == FAILED and not state.ignored]
        self.failure: Reason | None = min(failed, key=_end).reason if failed else None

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
            else:
                graph.done(self._next_finished())
        console.show_live("")

    def skip(self, index: int, why: str) -> None:
        if self.states[index].state == PENDING:
            self.states[index] = self.states[index]._replace(state=SKIPPED, detail=why)
            self._ledger.note_step(index, self.states[index], sync=False)
            self._shop.prefetcher.release(self._steps[index].name)

    def _start(self, index: int) -> bool:
        step = self._steps[index]
        if self.states[index].state not in (PENDING, RUNNING):
            return False
        deadline = self._overtime if step.always else self._deadline
        if why := deadline.stopped() or self._ledger.write_error:
            self.failure = self.failure or Reason.of(why)
        if deadline.stopped() or (self.failure and not step.always):
            # It stays pending in the journal: if the system is going down, the next boot must still run it.
            self._shop.prefetcher.release(step.name)
            return False
        execution = Execution(self._shop, index, step, self.states[index], Deadline(parent=deadline))
        self._running[index], self._unpublished = execution, True

        def work() -> None:
            try:
                self._results.put((index, execution.run()))
            except BaseException as error:
                self._results.put((index, error))

        threading.Thread(target=work, daemon=True).start()
        return True

    def _next_finished(self) -> int:
        while True:
            self._report()
            self._give_up_on_stuck_steps()
            with contextlib.suppress(queue.Empty):
                index, result = self._results.get(timeout=POLL_SECONDS)
                if self._running.pop(index, None):
                    break
        if isinstance(result, BaseException):
            raise result
        self.states[index], self._unpublished = result, True
        if result.state == FAILED and not result.ignored and not self.failure:
            self.failure = result.reason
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
                self._results.put((index, execution.give_up(why)))

    def _report(self) -> None:
        """Show what is running: on the terminal, in the unit's status line and in `status`."""
        now = time.monotonic()
        if now < self._next_report:
            return
        self._next_report = now + 0.25
        running = list(self._running.values())
        progress = {e.step.name: SECRETS.mask(e.context.progress) for e in running if e.context and e.context.progress}
        elapsed = self._ledger.elapsed()
        spans = {e.step.name: show_duration(int(elapsed - (e.state.started or elapsed))) for e in running}
        line = ", ".join(f"{name} {span} {progress.get(name, '')}".rstrip() for name, span in spans.items())
        position = f"step {min(self._running) + 1} of {len(self._steps)}"
        console.show_live(f"{position}: {line}")
        systemd.show_status(f"{position}: {line}")
        with contextlib.suppress(OSError):
            write_file(self._ledger.store.progress_path, json.dumps(progress).encode(), sync=False)
        if self._unpublished and now >= self._next_publish:
            self._unpublished = any(e.state.state == PENDING for e in running)
            self._ledger.publish()
            # Rewriting a long status must stay a small share of the time.
            self._next_publish = now + 20 * (time.monotonic() - now)


def _end(step: StepState) -> float:
    return (step.started or 0) + step.seconds
