"""One step: its condition, its values, its attempts, and the record of each."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import re
import threading
import zlib
from collections import Counter, defaultdict
from typing import Any, Callable

import tenacity

from agent.config.batching import Batch
from agent.config.plan import Item, Step
from agent.config.scope import Evaluation, Scope
from agent.config.settings import Controls
from agent.deadline import POLL_SECONDS, Deadline
from agent.durations import show_duration
from agent.engine.limits import Limits, Suspended
from agent.engine.prefetch import Prefetcher
from agent.engine.values import Values
from agent.errors import AgentError, Relieved, Stopped, explain
from agent.host.durable import sync_disks
from agent.logs import log
from agent.logs.step_output import StepOutput
from agent.promise.record import FAILED, RUNNING, SKIPPED, SUCCEEDED, StepState
from agent.promise.verdict import may_repeat
from agent.redaction import SECRETS
from agent.retry import backoff
from agent.state.reasons import reason_of
from agent.state.run import Run
from agent.steps.action import Action, Context, Reboot, Skip
from agent.steps.options import as_text
from agent.terminal import shorten

REBOOT_SECONDS = 180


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
    has_changed: Callable[[str], bool]
    meanwhile: Callable[[], None] = lambda: None  # called again and again while cloud-init is awaited
    batches: dict[str, Batch] = dataclasses.field(default_factory=dict)
    turns: dict[str, threading.Lock] = dataclasses.field(default_factory=lambda: defaultdict(threading.Lock))


class Execution:
    def __init__(self, shared: Shared, index: int, step: Step, deadline: Deadline) -> None:
        self._shared, self._run, self._limits, self._index = shared, shared.run, shared.limits, index
        self.step, self.state, self.deadline = step, shared.run.steps[index], deadline
        self.attempt_deadline = deadline
        self.context: Context | None = None
        self._controls = Controls()
        self._has_begun = self.state.attempts > 0
        self._given_up = False
        self._item, self._item_key, self._is_item_secret = step.item, "", False
        log_path = self._run.machine.layout.step_log(self._run.record.phase, index)
        self._output = StepOutput(log_path, self.state.name, withheld=step.sensitive)

    def run(self) -> StepState:
        """Raises only Suspended or Relieved. Any other trouble becomes the step's result."""
        cut_off = self.state.state == RUNNING
        if not self.step.action.local:
            self._shared.before_command()  # not within the step's own timeout
        started = self._run.elapsed() if self.state.started is None else self.state.started
        self.state = self.state._replace(started=started)
        try:
            if self.step.item and not self.step.item.number:
                self._begin_lists()
            if self.step.each is None:
                self._do(cut_off)
            else:
                self._do_items(cut_off)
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
            self._shared.prefetcher.release(self.step.name)

    def fail(self, error: BaseException, *, ignored: bool = False) -> StepState:
        cause = explain(error, "step_failed")
        if self._item_key and self._item:
            is_shown = not (self._is_item_secret or self.step.sensitive)
            label = shorten(SECRETS.mask(as_text(self._item.value)), 60) if is_shown else self._item.number + 1
            cause = AgentError(cause.code, f"item {label}: {cause.message}", cause.hint)
        if cause.code == "internal_error":
            log.debug("step_error", step=self.step.name, exc_info=error)
        ignored = ignored or (self._controls.ignore_errors and not self.deadline.stopped())
        return self._finish(FAILED, reason=reason_of(cause, self.state.name, str(self.step.position)), ignored=ignored)

    def give_up(self, why: Stopped) -> StepState:
        """For a step that is stuck in the kernel. Its thread is left behind, and records nothing more."""
        state = self.fail(why)
        self._given_up = True
        return state

    def _do(self, cut_off: bool) -> None:
        evaluation = self._evaluation(self.deadline)
        # `when` comes first, as the step's other values may not exist if it is false.
        if self.step.when and not cut_off and not self._holds(self.step.when, evaluation):
            raise Skip("its condition is false")
        self._controls = evaluation.build(Controls, self.step.controls)[0]
        if error := self._missing_variable():
            raise _Unset(error)
        if cut_off:
            self._account_for_cut()
        self._attempts()

    def _do_items(self, cut_off: bool) -> None:
        """Each is stored as it is done, by its value: after a reboot, the list may come in another order."""
        evaluation, when = self._evaluation(self.deadline), self.step.when
        if when and not re.search(r"\bitem\b", when) and not cut_off and not self._holds(when, evaluation):
            raise Skip("its condition is false")
        items, self._is_item_secret = self._items(evaluation)
        counts, has_run, ignored = Counter[str](), bool(self.state.items_done), []
        if not has_run:
            self._begin_lists()
        for number, value in enumerate(items):
            text = json.dumps(value, sort_keys=True)
            counts[text] += 1
            self._item = Item(value, number)
            self._item_key = f"{zlib.crc32(text.encode()):x}-{len(text)}-{counts[text]}"
            if self._item_key not in self.state.items_done:
                try:
                    with contextlib.suppress(Skip):
                        self._do(cut_off and self.state.attempts > 0)
                        has_run = True
                except (AgentError, OSError) as error:
                    self._limits.suspend_if_stopping()
                    if not self._controls.ignore_errors or self.deadline.stopped():
                        raise
                    ignored.append((self._item, error))
                self._note(attempts=0, items_done=(*self.state.items_done, self._item_key), sync=True)
                self._has_begun = cut_off = False
        if ignored:
            self._item, first = ignored[0]
            raise first
        if not has_run:
            raise Skip("every item was skipped" if items else "its list is empty")
        self.state = self.state._replace(attempts=1)

    def _begin_lists(self) -> None:
        self._shared.values.capture({name: [] for name in self.step.captures()}, False)

    def _capture(self, context: Context) -> None:
        item = f"{self.step.name} {self._item_key}" if self._item else ""
        self._shared.values.capture(context.captured, self.step.sensitive, item)

    def _items(self, evaluation: Evaluation) -> tuple[list[Any], bool]:
        values, secret_keys = evaluation.values(Controls, {"each": self.step.each})
        return values["each"], bool(secret_keys)

    def _holds(self, when: str, evaluation: Evaluation) -> bool:
        return evaluation.condition(when)

    def _evaluation(self, deadline: Deadline, batch: Batch | None = None) -> Evaluation:
        evaluation = Evaluation(self._shared.scope, deadline, batch=batch)
        evaluation.item = self._item and self._item._replace(is_secret=self._is_item_secret)
        return evaluation

    def _missing_variable(self) -> AgentError | None:
        """Without it, a script might take `rm -r "$DIR/"` at its word."""
        missing = self._shared.missing_env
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
            self.state = self.state._replace(attempts=max(0, self.state.attempts - 1), changed=changed)

    def _may_retry(self, error: BaseException) -> bool:
        if self._run.unstored or self._given_up or error is self._limits.interrupted:
            return False
        may_pass = isinstance(error, (AgentError, OSError))
        return may_pass and self.state.attempts <= self._controls.retries and not self.deadline.stopped()

    def _attempts(self) -> None:
        def announce(state: tenacity.RetryCallState) -> None:
            self._limits.suspend_if_stopping()
            self.attempt_deadline = self.deadline
            error = explain((state.outcome and state.outcome.exception()) or OSError(), "step_failed")
            log.warning("step_retrying", step=self.step.name, attempt=self.state.attempts, error=error.message)

        def pause(seconds: float) -> None:
            self.deadline.sleep(seconds)
            self.deadline.check()

        delay = self._controls.retry_delay
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(self._may_retry),
            wait=backoff(1, 30) if delay is None else tenacity.wait_fixed(delay),
            before_sleep=announce,
            sleep=pause,
        )
        retrying(self._attempt_in_turn)

    def _attempt_in_turn(self) -> None:
        turn = self._shared.turns[self.step.action.takes_turns] if self.step.action.takes_turns else threading.Lock()
        while not turn.acquire(timeout=POLL_SECONDS):
            self.deadline.check()
        try:
            self._attempt()
        finally:
            turn.release()

    def _attempt(self) -> None:
        deadline, controls = self.deadline, self._controls
        if controls.timeout:
            why = Stopped(
                "step_timeout",
                f"timed out after {show_duration(controls.timeout)}",
                "find what it waits for, or raise its timeout",
            )
            deadline = deadline.at_most(controls.timeout, why)
        self.attempt_deadline = deadline
        try:
            self._apply(deadline)
        except AgentError as error:
            why_stopped = deadline.stopped()
            if why_stopped and error.message == why_stopped.message and self.context and self.context.stragglers:
                message = f"{error.message}; still running: {', '.join(self.context.stragglers)}"
                raise Stopped(error.code, message, error.hint) from error
            if why_stopped and error.message != why_stopped.message:  # what it was waiting for says more
                raise Stopped(why_stopped.code, f"{why_stopped.message}: {error.message}", error.hint) from error
            raise

    def _apply(self, deadline: Deadline) -> None:
        attempts = self.state.attempts
        batch = None if attempts else self._shared.batches.get(self.step.name)  # a retry reads afresh
        evaluation = self._evaluation(deadline, batch)
        if self.state.state != RUNNING:
            log.info("step_started", step=self.step.name)
        # A step that may not be repeated has used its attempt only once it is on disk that it began.
        self._note(state=RUNNING, attempts=attempts + self.step.is_repeatable, sync=False)
        try:
            action, secret_options = self._build(evaluation)
        except AgentError:
            self.state = self.state._replace(attempts=attempts + 1)
            raise
        if self.step.sensitive:
            SECRETS.add_pieces([getattr(action, key, None) for key in ("env", "content", "line", "merge")])
            secret_options |= {"content", "line", "merge"}
        self._shared.values.note_secrets(sensitive=self.step.sensitive)
        self.context = context = self._context(deadline, evaluation, secret_options)
        interruptions = self._limits.interruptions
        try:
            changed = self._perform(action, context, evaluation)
        finally:
            if not action.local:
                self._shared.prefetcher.sources_may_have_changed()
        if context.ran_command:
            sync_disks()  # or a power cut could keep the record of this step and lose its work
            if self._limits.interrupted and self._limits.interruptions > interruptions:
                raise self._limits.interrupted  # it may have had the same TERM, and exited 0 with its work undone
        self._capture(context)
        self.state = self.state._replace(changed=changed or self.state.changed)

    def _build(self, evaluation: Evaluation) -> tuple[Action, frozenset[str]]:
        return evaluation.build(self.step.action, self.step.options)

    def _perform(self, action: Action, context: Context, evaluation: Evaluation) -> bool:
        if not self._has_begun and (why := action.why_skip()):
            raise Skip(why)
        if not self.step.is_repeatable:
            self._limits.suspend_if_stopping()
            context.deadline.check()
            self._note(attempts=self.state.attempts + 1, sync=True)
        if self._run.unstored:
            raise self._run.unstored
        self._has_begun = True
        return action.apply(context)

    def _context(self, deadline: Deadline, evaluation: Evaluation, secret_options: frozenset[str]) -> Context:
        shared = self._shared
        return Context(
            name=self.step.name,
            layout=self._run.machine.layout,
            deadline=deadline,
            aws=shared.scope.aws,
            env=shared.env,
            output=self._output.write,
            register=self._run.store.commands,
            prefetcher=shared.prefetcher,
            has_changed=shared.has_changed,
            render=evaluation.render,
            note_input=shared.scope.inputs.__setitem__,
            secret_options=secret_options,
            health=self._run.request.watch.health or {},
            launch=self._run,
            item_key=self._item_key,
            is_sensitive=self.step.sensitive,
            meanwhile=shared.meanwhile,
        )

    def _reboot(self) -> StepState:
        """Stored as done first. Only a new boot id lets the run go on, so that confirms it."""
        try:
            if not self._run.machine.can_reboot():
                log.warning("would_reboot", step=self.step.name)
                return self._finish(SUCCEEDED)
            self._shared.values.save()
            self._finish(SUCCEEDED, changed=True)
            if self._run.unstored:
                raise self._run.unstored
            log.info("rebooting")
            self._run.machine.change_power("reboot")
            if self._run.clock.wait(self._run.machine.is_stopping, REBOOT_SECONDS):
                raise Suspended
            hint = "look for an inhibitor: systemd-inhibit --list"
            raise AgentError("power_failed", "the machine did not reboot", hint)
        except AgentError as error:
            return self.fail(error)

    def _finish(self, state: str, **changes: object) -> StepState:
        self._output.close()
        self._shared.after_step()
        seconds = round(self._run.elapsed() - (self.state.started or 0), 3)
        self._note(state=state, seconds=seconds, sync=True, **changes)
        fields = {"step": self.step.name, "seconds": round(seconds, 2)}
        if state == SUCCEEDED:
            log.info("step_succeeded", **fields, changed=self.state.changed)
        elif state == SKIPPED:
            log.info("step_skipped", step=self.step.name, why=self.state.detail)
        elif self.state.ignored and self.state.reason:
            log.warning("step_failure_ignored", **fields, error=self.state.reason.message)
        else:
            log.error("step_failed", **fields)
        return self.state

    def _note(self, *, sync: bool, **changes: object) -> None:
        if not self._given_up:
            self.state = self.state._replace(**changes)  # type: ignore[arg-type]
            self._run.note_step(self._index, self.state, sync=sync)
