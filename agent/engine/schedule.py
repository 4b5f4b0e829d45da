"""Starts each step when those that it waits for have finished, and stops them all at the first failure.

A computed list takes a turn for each item, so that its items start and stop by the rules that written ones do.
"""

from __future__ import annotations

import graphlib
import heapq
import queue
import time
from collections.abc import Sequence

from agent.config.plan import Step, prerequisites
from agent.deadline import POLL_SECONDS, Deadline
from agent.engine.execution import Execution
from agent.engine.reporter import Reporter
from agent.engine.shared import Shared
from agent.errors import Stopped
from agent.logs import console
from agent.promise.record import SKIPPED, Reason, StepState
from agent.promise.verdict import ended_well, first_failure, is_due
from agent.state.reasons import reason_of

MOST_AT_ONCE = 16
# TERM, then KILL, take six seconds. A step that is still there after this is stuck in the kernel.
STUCK_SECONDS = 8


class Schedule:
    def __init__(self, shared: Shared, steps: Sequence[Step], execution_type: type[Execution]) -> None:
        self._shared = shared
        self._run = shared.run
        self._steps = steps
        self._always_steps = [index for index, step in enumerate(steps) if step.always]
        self._execution_type = execution_type
        self._reporter = Reporter(shared.run, len(steps))
        self._running: dict[int, Execution] = {}
        self._overdue_since: dict[int, float] = {}
        self._results: queue.SimpleQueue[tuple[Execution, StepState | BaseException]] = queue.SimpleQueue()
        self.has_failed = any(_is_failure(step) for step in self._run.steps)

    def run(self, indexes: range) -> None:
        """Run those steps. Of those that are ready, the first in the config starts first."""
        graph = self._graph_of(indexes)
        ready: list[int] = []
        while graph.is_active():
            for index in graph.get_ready():
                heapq.heappush(ready, index)

            if ready and len(self._running) < MOST_AT_ONCE:
                index = heapq.heappop(ready)
                has_started = self._start(index)
                if not has_started:
                    graph.done(index)
                continue

            index = self._collect_one()
            has_more_items = self._shared.lists.has_more(index) and is_due(self._run.steps[index])
            if has_more_items:
                heapq.heappush(ready, index)
            else:
                graph.done(index)
        console.show_live("")

    def skip(self, indexes: range, why: str) -> None:
        for index in indexes:
            state = self._run.steps[index]
            if is_due(state):
                self._run.note_step(index, state._replace(state=SKIPPED, detail=why), sync=False)

    def _graph_of(self, indexes: range) -> graphlib.TopologicalSorter[int]:
        steps = [self._steps[index] for index in indexes]
        waits_for = {}
        for index, offsets in zip(indexes, prerequisites(steps)):
            waits_for[index] = [indexes[offset] for offset in offsets]

        graph = graphlib.TopologicalSorter(waits_for)
        graph.prepare()
        return graph

    def _start(self, index: int) -> bool:
        """Start that step, or its next item, if it is still to run. Tell whether it was started."""
        if not is_due(self._run.steps[index]):
            return False

        step = self._steps[index]
        deadline = self._deadline_of(step)
        if deadline.stopped() or self._run.unstored:
            self.has_failed = True

        is_barred_by_failure = self.has_failed and not step.always
        if deadline.stopped() or is_barred_by_failure:
            # The step stays pending in the journal: if the system is going down, the next boot must still run it.
            self._shared.prefetcher.release(step.name)
            return False

        step, progress = self._shared.lists.next_turn(index, step)
        execution = self._execution_type(self._shared, step, progress, Deadline(parent=deadline))
        if step.always:
            execution.failure = self._failure_so_far()
        self._running[index] = execution
        self._reporter.note_change()
        self._run_in_thread(execution)
        return True

    def _failure_so_far(self) -> Reason | None:
        """Return the reason that the verdict will give, if the run is sure by now to fail."""
        states = self._run.steps
        step_failure = first_failure(states)
        if step_failure:
            return step_failure

        limits = self._shared.limits
        if limits.interrupted:
            return reason_of(limits.interrupted)

        # The deadline may pass between two steps. That is a failure only if it leaves one undone.
        out_of_time = limits.before_always.stopped()
        has_undone_steps = any(is_due(state) and not step.always for step, state in zip(self._steps, states))
        if out_of_time and has_undone_steps:
            return reason_of(out_of_time)
        return None

    def _deadline_of(self, step: Step) -> Deadline:
        limits = self._shared.limits
        if step.always:
            return limits.overtime
        if any(is_due(self._run.steps[index]) for index in self._always_steps):
            return limits.before_always
        return limits.deadline

    def _run_in_thread(self, execution: Execution) -> None:
        def work() -> None:
            result: StepState | BaseException
            try:
                result = execution.run()
            except BaseException as error:  # The main thread raises it again.
                result = error
            self._results.put((execution, result))

        try:
            self._run.machine.in_background(work)
        except RuntimeError as error:  # No thread can be started.
            state = execution.fail(error)
            self._results.put((execution, state))

    def _collect_one(self) -> int:
        """Wait until a running step has ended, and return its index."""
        execution, result = self._wait_for_result()
        del self._running[execution.index]
        self._overdue_since.pop(execution.index, None)
        if isinstance(result, BaseException):
            raise result

        self._reporter.note_change()
        if _is_failure(result) and not self.has_failed:
            self.has_failed = True
            self._stop_running_steps(failed=result)
        return execution.index

    def _wait_for_result(self) -> tuple[Execution, StepState | BaseException]:
        while True:
            self._reporter.report(list(self._running.values()))
            self._give_up_on_stuck_steps()
            try:
                execution, result = self._results.get(timeout=POLL_SECONDS)
            except queue.Empty:
                continue
            # A step that was given up on may end after all. That result is dropped.
            if self._running.get(execution.index) is execution:
                return execution, result

    def _stop_running_steps(self, failed: StepState) -> None:
        for execution in self._running.values():
            if not execution.step.always:
                execution.deadline.cancel(Stopped("stopped", f'stopped, as step "{failed.name}" failed'))

    def _give_up_on_stuck_steps(self) -> None:
        now = time.monotonic()
        for index, execution in self._running.items():
            why = execution.attempt_deadline.stopped()
            if not why:
                self._overdue_since.pop(index, None)
                continue

            overdue_since = self._overdue_since.setdefault(index, now)
            if now - overdue_since > STUCK_SECONDS:
                state = execution.give_up(why)
                self._results.put((execution, state))


def _is_failure(step: StepState) -> bool:
    if is_due(step):  # An item may have failed while the rest of its list is still to run.
        return bool(step.item_reason) and not step.ignored
    return not ended_well(step)
