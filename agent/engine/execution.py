"""One step: its condition, its values, its attempts, and the record of each."""

from __future__ import annotations

import dataclasses
import threading
import time
from collections import defaultdict
from typing import Callable

import tenacity

from agent.config.batching import Batch
from agent.config.plan import Step
from agent.config.scope import Evaluation, Scope
from agent.config.settings import Controls
from agent.deadline import POLL_SECONDS, Deadline
from agent.durations import show_duration
from agent.engine.prefetch import Prefetcher
from agent.engine.values import Values
from agent.errors import AgentError, Stopped, explain
from agent.host import systemd
from agent.host.durable import sync_disks
from agent.logs import log
from agent.logs.step_output import StepOutput
from agent.redaction import SECRETS
from agent.retry import backoff
from agent.run.rehearsed import forgive_stand_in, missing_object_forgiven, show
from agent.state.ledger import Ledger
from agent.state.record import FAILED, RUNNING, SKIPPED, SUCCEEDED, Reason, StepState
from agent.steps.action import Context, Reboot, Skip

REBOOT_SECONDS = 180


class Suspended(Exception):
    """The system is going down. Nobody settles: the next boot goes on with the run."""


@dataclasses.dataclass
class Workshop:
    """What all the steps of a run share."""

    ledger: Ledger
    scope: Scope
    values: Values
    env: dict[str, str]
    prefetcher: Prefetcher
    before_command: Callable[[], None]  # waits until a signal needs nothing more that a command could break
    has_changed: Callable[[str], bool]
    batches: dict[str, Batch] = dataclasses.field(default_factory=dict)
    turns: dict[str, threading.Lock] = dataclasses.field(default_factory=lambda: defaultdict(threading.Lock))


def suspend_if_stopping(ledger: Ledger) -> None:
    if not ledger.layout.rehearsal and systemd.is_stopping():
        raise Suspended


class Execution:
    def __init__(self, shop: Workshop, index: int, step: Step, state: StepState, deadline: Deadline) -> None:
        self._shop, self._ledger, self._index, self.step = shop, shop.ledger, index, step
        self.state, self.deadline = state, deadline
        self.attempt_deadline = deadline
        self.context: Context | None = None
        self._given_up = False
        self._output = StepOutput(
            self._ledger.layout.step_log(self._ledger.record.phase, index), step.name, withheld=step.sensitive
        )

    def run(self) -> StepState:
        """Raises only Suspended. Any other trouble becomes the step's result."""
        cut_off, controls = self.state.state == RUNNING, Controls()
        if not self.step.action.local:
            self._shop.before_command()  # not within the step's own timeout
        started = self._ledger.elapsed() if self.state.started is None else self.state.started
        self.state = self.state._replace(started=started)
        try:
            evaluation = Evaluation(self._shop.scope, self.deadline)
            # `when` comes first, as the step's other values may not exist if it is false.
            if self.step.when and not cut_off and not evaluation.condition(self.step.when):
                raise Skip("its condition is false")
            controls = evaluation.build(Controls, self.step.controls)[0]
            if cut_off:
                self._account_for_cut(controls)
            self._attempts(controls)
            return self._finish(SUCCEEDED)
        except Skip as skip:
            return self._finish(SKIPPED, detail=SECRETS.mask(str(skip)))
        except Reboot:
            return self._reboot()
        except Suspended:
            raise
        except Exception as error:
            suspend_if_stopping(self._ledger)
            return self.fail(error, ignored=controls.ignore_errors and not self.deadline.stopped())
        finally:
            self._shop.prefetcher.release(self.step.name)

    def fail(self, error: BaseException, *, ignored: bool = False) -> StepState:
        cause = explain(error, "step_failed")
        if cause.code == "internal_error":
            log.debug("step_error", step=self.step.name, exc_info=error)
        return self._finish(FAILED, reason=Reason.of(cause, self.step.name, str(self.step.position)), ignored=ignored)

    def give_up(self, why: Stopped) -> StepState:
        """For a step that is stuck in the kernel. Its thread is left behind, and records nothing more."""
        state = self.fail(why)
        self._given_up = True
        return state

    def _account_for_cut(self, controls: Controls) -> None:
        if self.step.action.repeatable:
            # It may have made its change before the cut, and would now find nothing to do.
            self.state = self.state._replace(attempts=max(0, self.state.attempts - 1), changed=self.state.attempts > 0)
        elif self.state.attempts > controls.retries:
            raise AgentError(
                "interrupted",
                "a reboot or a power cut ended it, and it is not known how far it got",
                "if it is safe to repeat, give it retries: 1; to reboot on purpose, use a reboot step",
            )

    def _attempts(self, controls: Controls) -> None:
        def worth_another(error: BaseException) -> bool:
            passing = isinstance(error, (AgentError, OSError)) and not self._ledger.write_error
            if self._ledger.layout.rehearsal == "show":  # nothing runs, so nothing would be different next time
                return False
            return passing and self.state.attempts <= controls.retries and not self.deadline.stopped()

        def announce(state: tenacity.RetryCallState) -> None:
            suspend_if_stopping(self._ledger)
            self.attempt_deadline = self.deadline
            error = explain((state.outcome and state.outcome.exception()) or OSError(), "step_failed")
            log.warning("step_retrying", step=self.step.name, attempt=self.state.attempts, error=error.message)

        def pause(seconds: float) -> None:
            self.deadline.sleep(seconds)
            self.deadline.check()

        wait = backoff(1, 30) if controls.retry_delay is None else tenacity.wait_fixed(controls.retry_delay)
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(worth_another), wait=wait, before_sleep=announce, sleep=pause
        )
        retrying(self._attempt_in_turn, controls)

    def _attempt_in_turn(self, controls: Controls) -> None:
        turn = self._shop.turns[self.step.action.takes_turns] if self.step.action.takes_turns else threading.Lock()
        while not turn.acquire(timeout=POLL_SECONDS):
            self.deadline.check()
        try:
            self._attempt(controls)
        finally:
            turn.release()

    def _attempt(self, controls: Controls) -> None:
        deadline = self.deadline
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
            if why_stopped and error.message != why_stopped.message:  # what it was waiting for says more
                raise Stopped(why_stopped.code, f"{why_stopped.message}: {error.message}", error.hint) from error
            raise

    def _apply(self, deadline: Deadline) -> None:
        attempts = self.state.attempts
        batch = None if attempts else self._shop.batches.get(self.step.name)  # a retry reads afresh
        evaluation = Evaluation(self._shop.scope, deadline, batch=batch)
        if self.state.state != RUNNING:
            log.info("step_started", step=self.step.name)
        # A step that may not be repeated has used its attempt only once it is on disk that it began.
        self._note(state=RUNNING, attempts=attempts + self.step.action.repeatable, sync=False)
        try:
            action, secret_options = evaluation.build(self.step.action, self.step.options)
        except AgentError as error:
            self.state = self.state._replace(attempts=attempts + 1)
            forgive_stand_in(error, self.step, evaluation, self._output.write)
            raise
        if self.step.sensitive:
            SECRETS.add_pieces([getattr(action, key, None) for key in ("env", "content", "line", "merge")])
            secret_options |= {"content", "line", "merge"}
        self.context = context = self._context(deadline, evaluation, secret_options)
        if not action.repeatable:
            suspend_if_stopping(self._ledger)
            deadline.check()
            self._note(attempts=attempts + 1, sync=True)
        if self._ledger.write_error:
            raise self._ledger.write_error
        if self._ledger.layout.rehearsal == "show":
            shown = show(self.step, action, context, evaluation, self._shop.scope.known)
            self._shop.values.capture(context.captured, False)
            raise shown
        try:
            with missing_object_forgiven(getattr(action, "fetch", ""), context.layout):
                changed = action.apply(context)
        finally:
            if not action.local:
                self._shop.prefetcher.sources_may_have_changed()
        if context.ran_command:
            sync_disks()  # or a power cut could keep the record of this step and lose its work
            if (why := self.deadline.stopped()) and why.code == "terminated":
                raise why  # it may have had the same TERM, and exited 0 with its work undone
        self._shop.values.capture(context.captured, self.step.sensitive)
        self.state = self.state._replace(changed=changed or self.state.changed)

    def _context(self, deadline: Deadline, evaluation: Evaluation, secret_options: frozenset[str]) -> Context:
        shop = self._shop
        return Context(
            name=self.step.name,
            layout=self._ledger.layout,
            deadline=deadline,
            aws=shop.scope.aws,
            env=shop.env,
            output=self._output.write,
            register=self._ledger.store.runtime / "commands",
            prefetcher=shop.prefetcher,
            has_changed=shop.has_changed,
            render=evaluation.render,
            note_input=shop.scope.inputs.__setitem__,
            secret_options=secret_options,
        )

    def _reboot(self) -> StepState:
        """Stored as done first. Only a new boot id lets the run go on, so that confirms it."""
        self._shop.values.save()
        self._finish(SUCCEEDED, changed=True)
        try:
            if self._ledger.write_error:
                raise self._ledger.write_error
            log.info("rebooting")
            systemd.change_power("reboot")
            for _ in range(5 * REBOOT_SECONDS):
                suspend_if_stopping(self._ledger)
                time.sleep(0.2)
            raise AgentError(
                "power_failed", "the machine did not reboot", "look for an inhibitor: systemd-inhibit --list"
            )
        except AgentError as error:
            return self.fail(error)

    def _finish(self, state: str, **changes: object) -> StepState:
        self._output.close()
        seconds = round(self._ledger.elapsed() - (self.state.started or 0), 3)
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
            self._ledger.note_step(self._index, self.state, sync=sync)
