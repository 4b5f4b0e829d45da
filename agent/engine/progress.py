"""Where an execution's state is recorded: in its step's own line of the journal, or as one item of that line."""

from __future__ import annotations

from typing import Any

from agent.config.plan import Item, Step
from agent.logs import log
from agent.promise.record import FAILED, PENDING, RUNNING, SKIPPED, SUCCEEDED, StepState
from agent.promise.verdict import is_due
from agent.state.run import Run

CONDITION_IS_FALSE = "its condition is false"


class Progress:
    """The state of a step. Each note of it becomes a line of the journal."""

    def __init__(self, run: Run, index: int, step: Step) -> None:
        self.index = index
        self.state = run.steps[index]
        self.is_closed = False  # A thread that was given up on records nothing more.
        self._run = run
        self._step = step

    def change(self, **changes: Any) -> None:
        """Change the state in memory only. The next note stores it."""
        self.state = self.state._replace(**changes)

    def note(self, *, sync: bool, **changes: Any) -> None:
        """Change the state, and append it to the journal."""
        if self.is_closed:
            return
        self.change(**changes)

        before = self._run.steps[self.index]
        after = self._line(before)
        if after.state == RUNNING and before.state != RUNNING:
            log.info("step_started", step=self._step.name)
        self._run.note_step(self.index, after, sync=sync)
        if not is_due(after):
            self._log_end(after)

    def _line(self, before: StepState) -> StepState:
        return self.state

    def _log_end(self, state: StepState) -> None:
        name = self._step.name
        seconds = round(state.seconds, 2)
        if state.state == SUCCEEDED:
            log.info("step_succeeded", step=name, seconds=seconds, changed=state.changed)
        elif state.state == SKIPPED:
            log.info("step_skipped", step=name, why=state.detail)
        elif state.ignored and state.reason:
            log.warning("step_failure_ignored", step=name, seconds=seconds, error=state.reason.message)
        else:
            log.error("step_failed", step=name, seconds=seconds)


class ItemProgress(Progress):
    """An item of a computed list. While it runs, the attempts in its step's line are its own."""

    def __init__(self, run: Run, index: int, step: Step, item: Item, *, is_last: bool) -> None:
        super().__init__(run, index, step)
        line = self.state
        was_cut_off = line.attempts > 0
        state = RUNNING if was_cut_off else PENDING
        self.state = StepState(line.name, line.kind, state, line.attempts)
        self._key = item.key
        self._is_last = is_last

    def _line(self, before: StepState) -> StepState:
        item = self.state
        if self._key in before.items_done:  # The item ended just as it was given up on.
            return before
        line = before._replace(changed=before.changed or item.changed)
        if line.started is None:
            line = line._replace(started=item.started)
        if is_due(item):
            return line._replace(state=item.state, attempts=item.attempts)

        line = _with_finished_item(line, self._key, item)
        stops_the_rest = item.state == FAILED and not item.ignored and not self._step.always
        if self._is_last or stops_the_rest:
            line = after_last_item(line)
            if item.state == FAILED:
                return line._replace(attempts=item.attempts)
            return line

        if item.reason:
            log.warning("item_failed", step=self._step.name, error=item.reason.message)
        return line


def _with_finished_item(line: StepState, key: str, item: StepState) -> StepState:
    seconds = round(item.ended - (line.started or 0), 3)
    line = line._replace(attempts=0, seconds=seconds, items_done=(*line.items_done, key))
    if item.state == SKIPPED:
        line = line._replace(items_skipped=line.items_skipped + 1)
        if item.detail != CONDITION_IS_FALSE:
            line = line._replace(detail=item.detail)
    if item.state == FAILED:
        # The step reports its first failure that counts, or else the first that was ignored.
        is_first_to_count = line.ignored and not item.ignored
        if not line.item_reason or is_first_to_count:
            line = line._replace(item_reason=item.reason, ignored=item.ignored)
    return line


def after_last_item(line: StepState) -> StepState:
    """How a step with a computed list has ended."""
    if line.item_reason:
        return line._replace(state=FAILED, attempts=1, reason=line.item_reason, detail="")
    if not line.items_done:
        return line._replace(state=SKIPPED, detail="its list is empty")
    if line.items_skipped == len(line.items_done):
        return line._replace(state=SKIPPED, detail=line.detail or "every item was skipped")
    return line._replace(state=SUCCEEDED, attempts=1, detail="")
