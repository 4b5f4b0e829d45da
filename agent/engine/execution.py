"""One step, or one item of a step: its condition, its values, its attempts, and the record of each."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Iterator
from typing import Any, Callable, TypeVar

import tenacity

from agent.config.batching import Batch
from agent.config.plan import Item, Step
from agent.config.scope import Evaluation
from agent.config.settings import Controls
from agent.deadline import POLL_SECONDS, Deadline
from agent.durations import show_duration
from agent.engine.limits import Suspended
from agent.engine.progress import CONDITION_IS_FALSE, Progress, after_last_item
from agent.engine.shared import Shared
from agent.errors import AgentError, Replaced, Stopped, explain
from agent.host.durable import sync_disks
from agent.logs import log
from agent.logs.step_output import StepOutput
from agent.promise.record import FAILED, PENDING, RUNNING, SKIPPED, SUCCEEDED, Reason, StepState
from agent.promise.verdict import may_repeat
from agent.redaction import SECRETS
from agent.redaction.names import mask_script
from agent.retry import backoff, retry
from agent.state.reasons import reason_of
from agent.steps.action import Action, Context, Reboot, Skip
from agent.steps.options import as_text
from agent.terminal import shorten

REBOOT_SECONDS = 180  # For the shutdown to begin, once a reboot has been asked for.
FIRST_RETRY_SECONDS = 1
LONGEST_RETRY_SECONDS = 30
ITEM_LABEL_WIDTH = 60
_CONTENT_OPTIONS = ("content", "line", "merge")  # These hold what a step writes to a file.

T = TypeVar("T")


class _MissingVariable(Exception):
    """The step names a variable that a drain has had to go on without."""

    def __init__(self, lookup_error: AgentError) -> None:
        super().__init__(lookup_error)
        self.lookup_error = lookup_error


class Execution:
    """`rehearse` overrides some of the public methods, to show a step in place of running it."""

    def __init__(self, shared: Shared, step: Step, progress: Progress, deadline: Deadline) -> None:
        self.shared = shared
        self.index = progress.index
        self.step = step
        self.deadline = deadline
        self.attempt_deadline = deadline  # During an attempt, this includes the step's timeout.
        self.context: Context | None = None
        self.failure: Reason | None = None  # For an `always` step, why the run had failed when the step began.

        self._run = shared.run
        self._limits = shared.limits
        self._progress = progress
        self._controls = Controls()
        self._has_begun = self.state.attempts > 0

        log_path = self._run.machine.layout.step_log(self._run.record.phase, self.index)
        self.output = StepOutput(log_path, self.state.name, withheld=step.sensitive)

    @property
    def state(self) -> StepState:
        return self._progress.state

    def run(self) -> StepState:
        """Run the step. It raises only Suspended or Replaced: any other trouble becomes the step's result."""
        if not self.step.action.local:
            self.shared.before_command()  # This wait does not count against the step's timeout.
        if self.state.started is None:
            self._progress.change(started=self._run.elapsed())

        try:
            if self.step.each is not None:
                return self._queue_items()
            self._run_attempts()
            return self._finish(SUCCEEDED)
        except Skip as skip:
            return self._finish(SKIPPED, detail=SECRETS.mask(str(skip)))
        except _MissingVariable as missing:
            # The run fails for the lookup, but the other steps go on.
            return self.fail(missing.lookup_error, ignored=True)
        except Reboot:
            return self._reboot()
        except (Suspended, Replaced):
            raise
        except Exception as error:
            self._limits.suspend_if_stopping()
            return self.fail(error)
        finally:
            self.shared.prefetcher.release(self.step.name)

    def fail(self, error: BaseException, *, ignored: bool = False) -> StepState:
        cause = explain(error, "step_failed")
        item = self.step.item
        if item and item.key:  # Only a computed item has a key. A written one is in its step's name.
            cause = AgentError(cause.code, f"item {self._label_of(item)}: {cause.message}", cause.hint)
        if cause.code == "internal_error":
            log.debug("step_error", step=self.step.name, exc_info=error)

        if self._controls.ignore_errors and not self.deadline.stopped():
            ignored = True
        reason = reason_of(cause, self.state.name, str(self.step.position))
        return self._finish(FAILED, reason=reason, ignored=ignored)

    def give_up(self, why: Stopped) -> StepState:
        """Fail a step that is stuck in the kernel. Its thread is left behind, and records nothing more."""
        state = self.fail(why)
        self._progress.is_closed = True
        return state

    # The methods that `rehearse` overrides.

    def condition_holds(self, when: str, evaluation: Evaluation) -> bool:
        return evaluation.condition(when)

    def evaluate_items(self, evaluation: Evaluation) -> tuple[list[Any], bool]:
        """Return the step's list, and whether it is secret."""
        values, secret_keys = evaluation.values(Controls, {"each": self.step.each})
        return values["each"], bool(secret_keys)

    def build_action(self, evaluation: Evaluation) -> tuple[Action, frozenset[str]]:
        """Return the step's action, and the names of its secret options."""
        return evaluation.build(self.step.action, self.step.options)

    def perform(self, action: Action, context: Context, evaluation: Evaluation) -> bool:
        """Do the step's work, and tell whether it changed anything."""
        if not self._has_begun:
            self._skip_if_needless(action, context)

        if not self.step.is_repeatable:
            self._limits.suspend_if_stopping()
            context.deadline.check()
            with self._timeout_paused():
                self._progress.note(attempts=self.state.attempts + 1, sync=True)
        if self._run.unstored:
            raise self._run.unstored

        self._has_begun = True
        return action.apply(context)

    def may_retry(self, error: BaseException) -> bool:
        if self._run.unstored or self._progress.is_closed or error is self._limits.interrupted:
            return False
        return isinstance(error, (AgentError, OSError)) and not self.deadline.stopped()

    def begin_capture_lists(self) -> None:
        """A step with `each` captures lists, to which each item adds."""
        empty_lists: dict[str, Any] = {name: [] for name in self.step.captures()}
        self.shared.values.capture(empty_lists, secret=False)

    def store_captures(self, context: Context) -> None:
        item = f"{self.step.name} {self.step.item.key}" if self.step.item else ""
        self.shared.values.capture(context.captured, secret=self.step.sensitive, item=item)

    # Before the first attempt: the list, the condition and the controls.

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
            has_items = lists.has_more(self.index) or self.state.items_done
            if not has_items:
                self.begin_capture_lists()

        if lists.has_more(self.index):
            return self.state
        ended = after_last_item(self.state)
        return self._finish(ended.state, attempts=ended.attempts, detail=ended.detail, reason=ended.reason)

    def _items_if_wanted(self, evaluation: Evaluation) -> tuple[list[Any], bool]:
        """A condition that is the same for every item comes first, as the list may not exist if that is false."""
        when = self.step.when
        is_untouched = self.state.state == PENDING and not self.state.items_done
        if when and is_untouched and not re.search(r"\bitem\b", when):
            with contextlib.suppress(AgentError):  # Each item meets that error again, under its own controls.
                if not self.condition_holds(when, evaluation):
                    raise Skip(CONDITION_IS_FALSE)
        return self.evaluate_items(evaluation)

    def _controls_if_wanted(self, evaluation: Evaluation) -> Controls:
        """The condition comes first, as the step's other values may not exist if it is false."""
        when = self.step.when
        was_cut_off = self.state.state == RUNNING
        if when and not was_cut_off and not self.condition_holds(when, evaluation):
            raise Skip(CONDITION_IS_FALSE)
        controls, _ = evaluation.build(Controls, self.step.controls)
        return controls

    def _look_up(self, evaluate: Callable[[Evaluation], T]) -> T:
        """Evaluate something before the step's controls are settled, under those of them that need no lookup."""

        def attempt() -> T:
            with self._timeout() as deadline:
                return evaluate(self._evaluation(deadline))

        without_lookups = self._evaluation(self.deadline, early=True)
        for key in self.step.controls:
            self._learn_control(key, without_lookups)

        try:
            # The journal does not count a lookup's attempts, so only the calls made here do.
            return self._with_retries(attempt, attempts_used=lambda calls_made: calls_made)
        except AgentError:
            if "ignore_errors" in self.step.controls:
                self._learn_control("ignore_errors", self._evaluation(self.deadline))
            raise

    def _learn_control(self, key: str, evaluation: Evaluation) -> None:
        with contextlib.suppress(AgentError):  # The control keeps its default.
            values, _ = evaluation.values(Controls, {key: self.step.controls[key]})
            self._controls = dataclasses.replace(self._controls, **values)

    def _check_variables(self) -> None:
        """A step must not run without a variable that it names: `rm -r "$DIR/"` would be taken at its word."""
        for name, lookup_error in self.shared.missing_env.items():
            options_text = str(dict(self.step.options))
            whole_name = rf"(?<![A-Z_]){name}\b"  # DIR matches neither DATA_DIR nor DIRS.
            if re.search(whole_name, options_text):
                raise _MissingVariable(lookup_error)

    def _resume_after_cut(self) -> None:
        """Account for an attempt that a reboot or a power cut ended."""
        if not may_repeat(self.state, self.step.is_repeatable, self._controls.retries):
            raise AgentError(
                "interrupted",
                "a reboot or a power cut ended it, and it is not known how far it got",
                "if it is safe to repeat, give it retries: 1; to reboot on purpose, use a reboot step",
            )
        if self.step.is_repeatable:
            # The step may have made its change before the cut, and would now find nothing to do.
            changed = self.state.changed or self.state.attempts > 0
            self._progress.change(attempts=max(0, self.state.attempts - 1), changed=changed)

    # The attempts.

    def _run_attempts(self) -> None:
        was_cut_off = self.state.state == RUNNING
        if self.step.item and self.step.item.number == 0:
            self.begin_capture_lists()

        self._controls = self._look_up(self._controls_if_wanted)
        self._check_variables()
        if was_cut_off:
            self._resume_after_cut()

        # The journal counts these attempts, so that those of an earlier boot count too.
        self._with_retries(self._attempt_in_turn, attempts_used=lambda _calls_made: self.state.attempts)

    def _with_retries(self, attempt: Callable[[], T], attempts_used: Callable[[int], int]) -> T:
        """Call `attempt` under the step's `retries`. `attempts_used` is given the number of calls made here."""

        def should_retry(call: tenacity.RetryCallState) -> bool:
            error = _error_of(call)
            if error is None:
                return False
            has_retries_left = attempts_used(call.attempt_number) <= self._controls.retries
            return has_retries_left and self.may_retry(error)

        def log_retry(call: tenacity.RetryCallState) -> None:
            self._limits.suspend_if_stopping()
            error = _error_of(call)
            assert error is not None
            message = explain(error, "step_failed").message
            log.warning("step_retrying", step=self.step.name, attempt=attempts_used(call.attempt_number), error=message)

        def pause(seconds: float) -> None:
            self.deadline.sleep(seconds)
            self.deadline.check()

        delay = self._controls.retry_delay
        wait = backoff(FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS) if delay is None else tenacity.wait_fixed(delay)
        retrying = tenacity.Retrying(retry=should_retry, wait=wait, before_sleep=log_retry, sleep=pause)
        return retrying(attempt)

    def _attempt_in_turn(self) -> None:
        """The wait for the step's turn does not count against its timeout."""
        with self._turn(), self._timeout() as deadline:
            self._attempt(deadline)

    def _attempt(self, deadline: Deadline) -> None:
        is_retry = self.state.attempts > 0
        batch = None if is_retry else self._batch()  # A retry reads its values afresh.
        evaluation = self._evaluation(deadline, batch)
        action, secret_options = self._begin_attempt(evaluation)

        context = self._make_context(deadline, evaluation, secret_options)
        self.context = context
        interruptions_before = self._limits.interruptions
        try:
            changed = self.perform(action, context, evaluation)
        finally:
            if not action.local:
                self.shared.prefetcher.sources_may_have_changed()

        with self._timeout_paused():
            if context.ran_command:
                sync_disks()  # Otherwise a power cut could keep the record of this step, and lose its work.
                self._check_not_interrupted(interruptions_before)
            self.store_captures(context)
        self._progress.change(changed=changed or self.state.changed)

    def _begin_attempt(self, evaluation: Evaluation) -> tuple[Action, frozenset[str]]:
        """Note that the step is running, build its action, and make its secrets known."""
        attempts_before = self.state.attempts
        # A step that may not be repeated uses its attempt only in `perform`, once it is on disk that it began.
        attempts = attempts_before + 1 if self.step.is_repeatable else attempts_before
        with self._timeout_paused():
            self._progress.note(state=RUNNING, attempts=attempts, sync=False)

        try:
            action, secret_options = self.build_action(evaluation)
        except AgentError:
            self._progress.change(attempts=attempts_before + 1)
            raise

        if self.step.sensitive:
            SECRETS.add_pieces([getattr(action, key, None) for key in ("env", *_CONTENT_OPTIONS)])
            secret_options = secret_options.union(_CONTENT_OPTIONS)
        with self._timeout_paused():
            self.shared.values.note_secrets(sensitive=self.step.sensitive)
        return action, secret_options

    def _skip_if_needless(self, action: Action, context: Context) -> None:
        why = action.why_skip()
        if not why:
            return
        if self.shared.earlier.is_unfinished(self.state.name):
            context.warn(
                f'step "{self.state.name}" was skipped as {why}, but its failed attempt may have left that: '
                "if so, remove it and run the step again"
            )
        raise Skip(why)

    def _check_not_interrupted(self, interruptions_before: int) -> None:
        """A command may have had the same TERM as the agent, and exited 0 with its work undone."""
        if self._limits.interrupted and self._limits.interruptions > interruptions_before:
            raise self._limits.interrupted

    def _batch(self) -> Batch | None:
        if self.step.action.local:
            return self.shared.batches.get(self.step.name)
        # Only the first item gets the batch, as it may write what the next one reads.
        return self.shared.batches.pop(self.step.name, None)

    def _evaluation(self, deadline: Deadline, batch: Batch | None = None, *, early: bool = False) -> Evaluation:
        evaluation = Evaluation(self.shared.scope, deadline, early=early, batch=batch)
        evaluation.item = self.step.item
        evaluation.failure = self.failure
        if not self.step.always:
            evaluation.time_left = self.deadline
        return evaluation

    def _make_context(self, deadline: Deadline, evaluation: Evaluation, secret_options: frozenset[str]) -> Context:
        shared = self.shared

        def note_input(name: str, version: str) -> None:
            shared.scope.inputs[name] = version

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
            note_input=note_input,
            secret_options=secret_options,
            health=self._run.request.watch.health or {},
            launch=self._run,
            item_key=self.step.item.key if self.step.item else "",
            is_sensitive=self.step.sensitive,
            meanwhile=shared.meanwhile,
        )

    # The step's turn, and its timeout.

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Hold the lock of the steps that must not run beside this one, if there are such steps."""
        group = self.step.action.takes_turns
        if not group:
            yield
            return

        lock = self.shared.turns[group]
        while not lock.acquire(timeout=POLL_SECONDS):
            self.deadline.check()
        try:
            yield
        finally:
            lock.release()

    @contextlib.contextmanager
    def _timeout(self) -> Iterator[Deadline]:
        """Give one attempt its deadline. If that passes, the attempt's error says so."""
        deadline = self.deadline
        if self._controls.timeout:
            deadline = deadline.at_most(self._controls.timeout, self._timeout_error())

        self.attempt_deadline = deadline
        try:
            yield deadline
        except AgentError as error:
            why_stopped = deadline.stopped()
            if not why_stopped:
                raise
            if error.message != why_stopped.message:  # The error tells what the step was waiting for.
                raise Stopped(why_stopped.code, f"{why_stopped.message}: {error.message}", error.hint) from error
            if self.context and self.context.stragglers:
                message = f"{error.message}; still running: {', '.join(self.context.stragglers)}"
                raise Stopped(error.code, message, error.hint) from error
            raise
        finally:
            self.attempt_deadline = self.deadline

    @contextlib.contextmanager
    def _timeout_paused(self) -> Iterator[None]:
        """The step's timeout stands still while the agent writes its records, or syncs the disks."""
        timeout = self.attempt_deadline
        if timeout is self.deadline:  # The step has no timeout.
            yield
            return

        seconds_left = timeout.remaining()
        timeout.reset(math.inf)
        try:
            yield
        finally:
            timeout.reset(seconds_left, self._timeout_error())

    def _timeout_error(self) -> Stopped:
        message = f"timed out after {show_duration(self._controls.timeout or 0)}"
        return Stopped("step_timeout", message, "find what it waits for, or raise its timeout")

    # The end of the step.

    def _reboot(self) -> StepState:
        """The step is stored as done first. Only a new boot id lets the run go on, so that confirms it."""
        machine = self._run.machine
        try:
            if not machine.can_reboot():
                log.warning("would_reboot", step=self.step.name)
                return self._finish(SUCCEEDED)

            self.shared.values.save()
            self._finish(SUCCEEDED, changed=True)
            if self._run.unstored:
                raise self._run.unstored

            log.info("rebooting")
            retry(lambda: machine.change_power("reboot"), self.attempt_deadline, longest=3)
            is_stopping = self._run.clock.wait(machine.is_stopping, REBOOT_SECONDS)
            if is_stopping:
                raise Suspended
            hint = "look for an inhibitor: systemd-inhibit --list"
            raise AgentError("power_failed", "the machine did not reboot", hint)
        except AgentError as error:
            return self.fail(error)

    def _label_of(self, item: Item) -> str:
        """How an error names an item: by its value, unless that is secret."""
        if item.is_secret or self.step.sensitive:
            return str(item.number + 1)
        text = mask_script(as_text(item.value))
        return shorten(SECRETS.mask(text), ITEM_LABEL_WIDTH)

    def _finish(self, state: str, **changes: object) -> StepState:
        self.output.close()
        self.shared.after_step()
        seconds = round(self._run.elapsed() - (self.state.started or 0), 3)
        self._progress.note(state=state, seconds=seconds, sync=True, **changes)
        return self.state


def _error_of(call: tenacity.RetryCallState) -> BaseException | None:
    return call.outcome.exception() if call.outcome else None
