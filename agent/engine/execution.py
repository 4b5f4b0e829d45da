"""One step, or one item of a step: its condition, its values, its attempts, and the record of each."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import re
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, Callable, TypeVar

import tenacity

from agent.config.batching import Batch
from agent.config.plan import Step
from agent.config.scope import Evaluation, Scope
from agent.config.settings import Controls
from agent.deadline import POLL_SECONDS, Deadline
from agent.durations import show_duration
from agent.engine.items import Lists
from agent.engine.limits import Limits, Suspended
from agent.engine.prefetch import Prefetcher
from agent.engine.progress import CONDITION_IS_FALSE, Progress, after_last_item
from agent.engine.values import Values
from agent.errors import AgentError, Relieved, Stopped, explain
from agent.host.durable import sync_disks
from agent.logs import log
from agent.logs.step_output import StepOutput
from agent.promise.changes import EarlierChanges
from agent.promise.record import FAILED, PENDING, RUNNING, SKIPPED, SUCCEEDED, StepState
from agent.promise.verdict import may_repeat
from agent.redaction import SECRETS
from agent.redaction.names import mask_script
from agent.retry import backoff, retry
from agent.state.reasons import reason_of
from agent.state.run import Run
from agent.steps.action import Action, Context, Reboot, Skip
from agent.steps.options import as_text
from agent.terminal import shorten

REBOOT_SECONDS = 180
T = TypeVar("T")


class _Unset(Exception):
    """The step names a variable that a drain has had to go on without."""


@dataclasses.dataclass
class Shared:
    """What all the steps of a run share."""

    run: Run
    limits: Limits
    scope: Scope
    values: Values
    env: dict[str, str]
    missing_env: dict[str, AgentError]  # variables that a drain goes on without
    prefetcher: Prefetcher
    before_command: Callable[[], None]  # waits until a signal needs nothing more that a command could break
    after_step: Callable[[], None]
    has_changed: Callable[[str, str], bool]  # given the step that asks, and the one that it names
    lists: Lists
    earlier: EarlierChanges
    meanwhile: Callable[[], None] = lambda: None  # called again and again while cloud-init is awaited
    batches: dict[str, Batch] = dataclasses.field(default_factory=dict)
    turns: dict[str, threading.Lock] = dataclasses.field(default_factory=lambda: defaultdict(threading.Lock))


class Execution:
    """`rehearse` overrides some of the public methods, to show a step in place of running it."""

    def __init__(self, shared: Shared, step: Step, progress: Progress, deadline: Deadline) -> None:
        self.shared = shared
        self._run = shared.run
        self._limits = shared.limits
        self._progress = progress
        self.index = progress.index
        self.step = step
        self.deadline = deadline
        self.attempt_deadline = deadline  # with the step's timeout, while that runs
        self.context: Context | None = None
        self._controls = Controls()
        self._has_begun = self.state.attempts > 0
        log_path = self._run.machine.layout.step_log(self._run.record.phase, self.index)
        self.output = StepOutput(log_path, self.state.name, withheld=step.sensitive)

    @property
    def state(self) -> StepState:
        return self._progress.state

    def run(self) -> StepState:
        """Raises only Suspended or Relieved. Any other trouble becomes the step's result."""
        if not self.step.action.local:
            self.shared.before_command()  # not within the step's own timeout
        if self.state.started is None:
            self._progress.change(started=self._run.elapsed())
        try:
            if self.step.each is not None:
                return self._queue_items()
            self._do()
            return self._finish(SUCCEEDED)
        except Skip as skip:
            return self._finish(SKIPPED, detail=SECRETS.mask(str(skip)))
        except _Unset as unset:
            return self.fail(unset.args[0], ignored=True)  # the run fails for it, but the other steps go on
        except Reboot:
            return self._reboot()
        except (Suspended, Relieved):
            raise
        except Exception as error:
            self._limits.suspend_if_stopping()
            return self.fail(error)
        finally:
            self.shared.prefetcher.release(self.step.name)

    def fail(self, error: BaseException, *, ignored: bool = False) -> StepState:
        cause = explain(error, "step_failed")
        item = self.step.item
        if item and item.key:  # a written item is in its step's name
            label = str(item.number + 1)
            if not (item.is_secret or self.step.sensitive):
                label = shorten(SECRETS.mask(mask_script(as_text(item.value))), 60)
            cause = AgentError(cause.code, f"item {label}: {cause.message}", cause.hint)
        if cause.code == "internal_error":
            log.debug("step_error", step=self.step.name, exc_info=error)
        ignored = ignored or (self._controls.ignore_errors and not self.deadline.stopped())
        return self._finish(FAILED, reason=reason_of(cause, self.state.name, str(self.step.position)), ignored=ignored)

    def give_up(self, why: Stopped) -> StepState:
        """For a step that is stuck in the kernel. Its thread is left behind, and records nothing more."""
        state = self.fail(why)
        self._progress.is_closed = True
        return state

    def _do(self) -> None:
        was_cut_off = self.state.state == RUNNING

        def decide(evaluation: Evaluation) -> Controls:
            # `when` comes first, as the step's other values may not exist if it is false.
            if self.step.when and not was_cut_off and not self.condition_holds(self.step.when, evaluation):
                raise Skip(CONDITION_IS_FALSE)
            return evaluation.build(Controls, self.step.controls)[0]

        if self.step.item and self.step.item.number == 0:
            self.begin_capture_lists()
        self._controls = self._look_up(decide)
        if error := self._missing_variable():
            raise _Unset(error)
        if was_cut_off:
            self._account_for_cut()
        self._with_retries(self._attempt_in_turn, lambda _: self.state.attempts)

    def _queue_items(self) -> StepState:
        """Work out a computed list. The schedule then gives each item an execution of its own."""
        lists = self.shared.lists
        try:
            values = lists.stored(self.index)
            is_secret = False
            if values is None:
                values, is_secret = self._look_up(self._items_if_wanted)
            lists.begin(self.index, self.step, values, is_secret=is_secret)
        finally:
            if not lists.has_more(self.index) and not self.state.items_done:
                self.begin_capture_lists()
        if lists.has_more(self.index):
            return self.state
        ended = after_last_item(self.state)
        return self._finish(ended.state, attempts=ended.attempts, detail=ended.detail, reason=ended.reason)

    def _items_if_wanted(self, evaluation: Evaluation) -> tuple[list[Any], bool]:
        """The list may not exist if a condition that is the same for every item is false."""
        when = self.step.when
        is_untouched = self.state.state == PENDING and not self.state.items_done
        if when and is_untouched and not re.search(r"\bitem\b", when):
            with contextlib.suppress(AgentError):  # each item meets that error again, under its own controls
                if not self.condition_holds(when, evaluation):
                    raise Skip(CONDITION_IS_FALSE)
        return self.evaluate_items(evaluation)

    def _look_up(self, work: Callable[[Evaluation], T]) -> T:
        """Work that comes before the step's controls are settled, under those that need no lookup."""

        def attempt() -> T:
            with self._timeout() as deadline:
                return work(self._evaluation(deadline))

        self._learn_controls(self.step.controls, self._evaluation(self.deadline, early=True))
        try:
            return self._with_retries(attempt, lambda tries: tries)
        except AgentError:
            self._learn_controls(self.step.controls.keys() & {"ignore_errors"}, self._evaluation(self.deadline))
            raise

    def _learn_controls(self, keys: Iterable[str], evaluation: Evaluation) -> None:
        for key in keys:
            with contextlib.suppress(AgentError):  # it keeps its default
                values, _ = evaluation.values(Controls, {key: self.step.controls[key]})
                self._controls = dataclasses.replace(self._controls, **values)

    def begin_capture_lists(self) -> None:
        self.shared.values.capture({name: [] for name in self.step.captures()}, False)

    def store_captures(self, context: Context) -> None:
        item = f"{self.step.name} {self.step.item.key}" if self.step.item else ""
        self.shared.values.capture(context.captured, self.step.sensitive, item)

    def evaluate_items(self, evaluation: Evaluation) -> tuple[list[Any], bool]:
        values, secret_keys = evaluation.values(Controls, {"each": self.step.each})
        return values["each"], bool(secret_keys)

    def condition_holds(self, when: str, evaluation: Evaluation) -> bool:
        return evaluation.condition(when)

    def _evaluation(self, deadline: Deadline, batch: Batch | None = None, *, early: bool = False) -> Evaluation:
        evaluation = Evaluation(self.shared.scope, deadline, early=early, batch=batch)
        evaluation.item = self.step.item
        return evaluation

    def _missing_variable(self) -> AgentError | None:
        """Without it, a script might take `rm -r "$DIR/"` at its word."""
        missing = self.shared.missing_env
        text = str(dict(self.step.options)) if missing else ""
        return next((error for name, error in missing.items() if re.search(rf"(?<![A-Z_]){name}\b", text)), None)

    def _account_for_cut(self) -> None:
        if not may_repeat(self.state, self.step.is_repeatable, self._controls.retries):
            raise AgentError(
                "interrupted",
                "a reboot or a power cut ended it, and it is not known how far it got",
                "if it is safe to repeat, give it retries: 1; to reboot on purpose, use a reboot step",
            )
        if self.step.is_repeatable:
            # It may have made its change before the cut, and would now find nothing to do.
            changed = self.state.changed or self.state.attempts > 0
            self._progress.change(attempts=max(0, self.state.attempts - 1), changed=changed)

    def may_retry(self, error: BaseException) -> bool:
        if self._run.unstored or self._progress.is_closed or error is self._limits.interrupted:
            return False
        return isinstance(error, (AgentError, OSError)) and not self.deadline.stopped()

    def _with_retries(self, work: Callable[[], T], attempts_used: Callable[[int], int]) -> T:
        """`attempts_used` is given the number of tries that this call has made."""

        def should_retry(state: tenacity.RetryCallState) -> bool:
            error = state.outcome.exception() if state.outcome else None
            has_retries_left = attempts_used(state.attempt_number) <= self._controls.retries
            return error is not None and has_retries_left and self.may_retry(error)

        def announce(state: tenacity.RetryCallState) -> None:
            self._limits.suspend_if_stopping()
            error = explain((state.outcome and state.outcome.exception()) or OSError(), "step_failed")
            attempt = attempts_used(state.attempt_number)
            log.warning("step_retrying", step=self.step.name, attempt=attempt, error=error.message)

        def pause(seconds: float) -> None:
            self.deadline.sleep(seconds)
            self.deadline.check()

        delay = self._controls.retry_delay
        retrying = tenacity.Retrying(
            retry=should_retry,
            wait=backoff(1, 30) if delay is None else tenacity.wait_fixed(delay),
            before_sleep=announce,
            sleep=pause,
        )
        return retrying(work)

    def _attempt_in_turn(self) -> None:
        turn = self.shared.turns[self.step.action.takes_turns] if self.step.action.takes_turns else threading.Lock()
        while not turn.acquire(timeout=POLL_SECONDS):
            self.deadline.check()
        try:
            with self._timeout() as deadline:
                self._apply(deadline)
        finally:
            turn.release()

    @contextlib.contextmanager
    def _timeout(self) -> Iterator[Deadline]:
        deadline = self.deadline
        if self._controls.timeout:
            deadline = deadline.at_most(self._controls.timeout, self._timed_out())
        self.attempt_deadline = deadline
        try:
            yield deadline
        except AgentError as error:
            why_stopped = deadline.stopped()
            if why_stopped and error.message == why_stopped.message and self.context and self.context.stragglers:
                message = f"{error.message}; still running: {', '.join(self.context.stragglers)}"
                raise Stopped(error.code, message, error.hint) from error
            if why_stopped and error.message != why_stopped.message:  # what it was waiting for says more
                raise Stopped(why_stopped.code, f"{why_stopped.message}: {error.message}", error.hint) from error
            raise
        finally:
            self.attempt_deadline = self.deadline

    def _timed_out(self) -> Stopped:
        message = f"timed out after {show_duration(self._controls.timeout or 0)}"
        return Stopped("step_timeout", message, "find what it waits for, or raise its timeout")

    @contextlib.contextmanager
    def _own_work(self) -> Iterator[None]:
        """The step's timeout stands still while the agent writes its records, or syncs the disks."""
        timeout = self.attempt_deadline
        if timeout is self.deadline:
            yield
            return
        left = timeout.remaining()
        timeout.reset(math.inf)
        try:
            yield
        finally:
            timeout.reset(left, self._timed_out())

    def _apply(self, deadline: Deadline) -> None:
        attempts = self.state.attempts
        evaluation = self._evaluation(deadline, None if attempts else self._batch())  # a retry reads afresh
        with self._own_work():
            # A step that may not be repeated has used its attempt only once it is on disk that it began.
            self._progress.note(state=RUNNING, attempts=attempts + self.step.is_repeatable, sync=False)
        try:
            action, secret_options = self.build_action(evaluation)
        except AgentError:
            self._progress.change(attempts=attempts + 1)
            raise
        if self.step.sensitive:
            SECRETS.add_pieces([getattr(action, key, None) for key in ("env", "content", "line", "merge")])
            secret_options |= {"content", "line", "merge"}
        with self._own_work():
            self.shared.values.note_secrets(sensitive=self.step.sensitive)
        self.context = context = self._context(deadline, evaluation, secret_options)
        interruptions = self._limits.interruptions
        try:
            changed = self.perform(action, context, evaluation)
        finally:
            if not action.local:
                self.shared.prefetcher.sources_may_have_changed()
        with self._own_work():
            if context.ran_command:
                sync_disks()  # or a power cut could keep the record of this step and lose its work
                if self._limits.interrupted and self._limits.interruptions > interruptions:
                    raise self._limits.interrupted  # it may have had the same TERM, and exited 0 with its work undone
            self.store_captures(context)
        self._progress.change(changed=changed or self.state.changed)

    def _batch(self) -> Batch | None:
        if self.step.action.local:
            return self.shared.batches.get(self.step.name)
        return self.shared.batches.pop(self.step.name, None)  # this item may write what the next one reads

    def build_action(self, evaluation: Evaluation) -> tuple[Action, frozenset[str]]:
        return evaluation.build(self.step.action, self.step.options)

    def perform(self, action: Action, context: Context, evaluation: Evaluation) -> bool:
        if not self._has_begun and (why := action.why_skip()):
            if self.shared.earlier.is_unfinished(self.state.name):
                context.warn(
                    f'step "{self.state.name}" was skipped as {why}, but its failed attempt may have left that: '
                    "if so, remove it and run the step again"
                )
            raise Skip(why)
        if not self.step.is_repeatable:
            self._limits.suspend_if_stopping()
            context.deadline.check()
            with self._own_work():
                self._progress.note(attempts=self.state.attempts + 1, sync=True)
        if self._run.unstored:
            raise self._run.unstored
        self._has_begun = True
        return action.apply(context)

    def _context(self, deadline: Deadline, evaluation: Evaluation, secret_options: frozenset[str]) -> Context:
        shared = self.shared
        return Context(
            name=self.step.name,
            layout=self._run.machine.layout,
            deadline=deadline,
            aws=shared.scope.aws,
            env=shared.env,
            output=self.output.write,
            register=self._run.store.commands,
            prefetcher=shared.prefetcher,
            has_changed=functools.partial(shared.has_changed, self.state.name),
            render=evaluation.render,
            note_input=shared.scope.inputs.__setitem__,
            secret_options=secret_options,
            health=self._run.request.watch.health or {},
            launch=self._run,
            item_key=self.step.item.key if self.step.item else "",
            is_sensitive=self.step.sensitive,
            meanwhile=shared.meanwhile,
        )

    def _reboot(self) -> StepState:
        """Stored as done first. Only a new boot id lets the run go on, so that confirms it."""
        try:
            if not self._run.machine.can_reboot():
                log.warning("would_reboot", step=self.step.name)
                return self._finish(SUCCEEDED)
            self.shared.values.save()
            self._finish(SUCCEEDED, changed=True)
            if self._run.unstored:
                raise self._run.unstored
            log.info("rebooting")
            retry(lambda: self._run.machine.change_power("reboot"), self.attempt_deadline, longest=3)
            if self._run.clock.wait(self._run.machine.is_stopping, REBOOT_SECONDS):
                raise Suspended
            hint = "look for an inhibitor: systemd-inhibit --list"
            raise AgentError("power_failed", "the machine did not reboot", hint)
        except AgentError as error:
            return self.fail(error)

    def _finish(self, state: str, **changes: object) -> StepState:
        self.output.close()
        self.shared.after_step()
        seconds = round(self._run.elapsed() - (self.state.started or 0), 3)
        self._progress.note(state=state, seconds=seconds, sync=True, **changes)
        return self.state
