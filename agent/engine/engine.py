"""One run's work: its config, then its steps. It records what happens, and leaves the verdict to others."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any, Callable

from agent.aws.connection import Aws
from agent.config.batching import batches
from agent.config.plan import Plan, Step
from agent.config.scope import Evaluation, Scope
from agent.engine import agenda
from agent.engine.execution import Execution, Shared
from agent.engine.items import Lists
from agent.engine.limits import Limits
from agent.engine.lookahead import start_downloads
from agent.engine.part import leave_out
from agent.engine.prefetch import Prefetcher
from agent.engine.preparation import Preparation
from agent.engine.schedule import Schedule
from agent.engine.values import Values
from agent.engine.wrap_up import leave_line, note_fingerprint
from agent.errors import AgentError, explain
from agent.host.anchor import Anchor
from agent.host.cloud_init import CloudInit
from agent.logs import console, log, open_log
from agent.promise.changes import EarlierChanges
from agent.promise.life import is_pooled
from agent.promise.phases import LAUNCH, LAUNCH_HOOK, ON_SERVICE, ON_TERMINATE
from agent.promise.record import StepState
from agent.promise.verdict import is_due
from agent.redaction import SECRETS
from agent.signals.codedeploy import remove_markers
from agent.state.cfn_signals import note_run
from agent.state.exported import keep_mentioned
from agent.state.run import Run
from agent.state.store import Store, all_records
from agent.state.view import publish
from agent.steps.own_signals import own_failure
from agent.userdata import account


class Engine:
    """`rehearse` replaces the three types below, and overrides some of the public methods."""

    scope_type: type[Scope] = Scope
    preparation_type: type[Preparation] = Preparation
    execution_type: type[Execution] = Execution

    def __init__(self, run: Run, aws: Aws, limits: Limits, before_command: Callable[[], None]) -> None:
        self._run, self._limits, self._layout = run, limits, run.machine.layout
        self._scope = self.scope_type(aws, run.request.vars, limits.deadline, run.record.termination)
        self._preparation = self.preparation_type(run, self._scope, limits)
        self._shared = Shared(
            run,
            limits,
            self._scope,
            Values(run, self._scope),
            self._preparation.env,
            self._preparation.missing_env,
            Prefetcher(aws, self._layout.state / "staging" / run.record.phase),
            before_command,
            self._after_step,
            self._has_changed,
            Lists(run),
            run.request.earlier.changes or EarlierChanges(),
        )
        self._plan, self._logs = Plan({}, {}), Anchor(self._layout.logs)
        self._steps: list[Step] = []
        self._on_service = range(0)
        self._schedule: Schedule | None = None
        self.is_planned = False
        self.error: AgentError | None = None  # one that a drain went on despite

    @property
    def has_failed(self) -> bool:
        return not self._schedule or self._schedule.has_failed

    def read_config(self) -> None:
        """Its listeners are stored even if it proves invalid, or the run is refused."""
        if self._run.phase.sections:
            note_run(self._run)
            self._plan = self._preparation.plan()
            keep_mentioned(self._run, self._options())
            self._shared.values.hide_literals(self._plan)
            self.error = next(iter(self._preparation.missing_env.values()), None)
            remove_markers(self._run)

    def await_cloud_init(self) -> None:
        """The config says who listens and for how long. What is wrong with it counts only once cloud-init has ended."""
        run, seen = self._run, list[object]()

        def adopt_config() -> None:
            """Again whenever cloud-init has written it."""
            if seen != [version := _version_of(run.request.config_source(self._layout).partition("#sha256=")[0])]:
                seen[:] = [version]
                fresh = type(self)(run, self._scope.aws, self._limits, self._shared.before_command)
                with contextlib.suppress(AgentError):
                    fresh.read_config()
                    fresh._allow_time()
                run.allow_until(self._limits.kill_at(overtime=False))

        adopt_config()
        if not run.request.refusal:
            self._steps, self._shared.meanwhile = [agenda.cloud_init_step(run)], adopt_config
            self._plan_steps().run(range(1))
            self._limits.suspend_if_stopping()

    def run_steps(self) -> None:
        """All but those of `on_service`."""
        run = self._run
        if run.request.refusal or not run.phase.sections:
            self.is_planned = not run.request.refusal
            return
        if not (run.unstored or run.phase.best_effort or run.store.has_reserve()):  # it is spent only on a verdict
            raise AgentError("state_unwritable", "the disk filled up before the last boot ended")
        if run.record.phase == LAUNCH:
            run.watch(**agenda.watch_of(self._plan))
        self._shared.values.restore(self._limits.deadline)
        with self._despite_errors():
            self._allow_time()
        self._steps, first = agenda.steps(run, self._plan)
        self._on_service = range(first, len(self._steps))
        schedule = self._plan_steps()
        self.is_planned = True
        if run.record.powers_off and run.machine.is_stopping() and any(map(is_due, run.steps)) and not self.has_failed:
            hint = "take the power-off out of the userdata"
            raise AgentError(
                "powered_off", "the userdata powered the host off before the launch's steps could run", hint
            )
        self.begin_downloads(self._steps[:first])
        unread = {name: value for name, value in self._scope.declared.items() if name not in self._scope.known}
        self._shared.batches = {step.name: batch for step, batch in zip(self._steps, batches(self._steps, unread))}
        schedule.run(range(first))
        if run.record.phase == LAUNCH and not self.has_failed and (health := self.health_settings()):
            run.watch(health=health)

    def run_on_service(self) -> bool:
        """Tells whether there was anything to run."""
        if self._schedule:
            self._schedule.run(self._on_service)
        return bool(self._on_service)

    def skip_on_service(self, why: str) -> None:
        if self._schedule:
            self._schedule.skip(self._on_service, why)

    def close(self) -> None:
        console.show_live("")
        self._shared.prefetcher.close()
        self._shared.values.save()
        with self._despite_errors(always=True):
            self._account_for_userdata()
        if self._layout.instance_store.exists() and not self.has_failed:
            with self._despite_errors(always=True):
                from agent.provision.instance_store import note_directories

                note_directories(self._layout)  # a script may have changed their owners

    def wrap_up(self) -> None:
        leave_line(self._run, self._scope, self.record_fingerprint())

    def _options(self) -> list[object]:
        """Those of all that this run may do."""
        steps = [step for section in self._run.phase.sections for step in self._plan.sections.get(section, ())]
        return [self._plan.settings.get("health"), *(step.options for step in steps)]

    def record_fingerprint(self) -> str:
        if not (self._schedule and self._preparation.has_config):
            return ""
        return note_fingerprint(self._run, self._plan, self._preparation.documents, self._scope)

    def _allow_time(self) -> None:
        run = self._run
        self._limits.allow(agenda.default_seconds(run))
        self._limits.allow(agenda.seconds(run, self._plan, Evaluation(self._scope, self._preparation.lookups())))

    def _plan_steps(self) -> Schedule:
        run, steps = self._run, self._steps
        states = [_pending(step) for step in steps]
        if run.request.part:
            states = leave_out(run.request.part, run.request.earlier, steps, states, self._shared.values)
        run.plan(states, self._limits.kill_at(overtime=_has_always(steps)))
        if run.unstored:
            raise run.unstored
        self._logs.hold()
        self._schedule = Schedule(self._shared, steps, self.execution_type, lambda: publish(run.machine, run.record))
        return self._schedule

    def _account_for_userdata(self) -> None:
        """Just before the verdict. A launch that awaits cloud-init has a step for the rest of the userdata."""
        run = self._run
        if run.phase.hook != LAUNCH_HOOK:
            return
        findings = []
        if run.record.phase == LAUNCH and not run.request.after_cloud_init:
            findings = account.findings_so_far(run.record, run.request, CloudInit(self._layout))
        if self.has_failed:  # An error before the run may be the cause of its own.
            account.keep_warnings(run, [finding._replace(is_failure=False) for finding in findings])
            return
        account.keep_warnings(run, findings)
        if failures := account.failures_among(findings):
            raise account.error_of(failures)
        if failures := own_failure(run, self._scope.aws, self._limits.deadline):
            raise account.error_of(failures, "step_failed")

    def health_settings(self) -> dict[str, Any] | None:
        return agenda.health_of(self._run, self._plan, self._shared.env, Evaluation(self._scope, self._limits.deadline))

    def begin_downloads(self, steps: list[Step]) -> None:
        states = list(self._run.steps)

        def work() -> None:
            try:
                start_downloads(steps, states, self._scope, self._shared.prefetcher, self._limits.deadline)
            except Exception:  # each step can fetch for itself
                log.debug("prefetch_error", exc_info=True)

        with contextlib.suppress(RuntimeError):
            self._run.machine.in_background(work)

    def _after_step(self) -> None:
        """It may have deleted our logs, or mounted a disk over them."""
        with contextlib.suppress(OSError):
            if self._logs.carry_over() or not self._layout.agent_log.exists():
                open_log(self._layout.agent_log)

    def _has_changed(self, follower: str, name: str) -> bool:
        """Whether the step `name` has made a change that the step `follower` is yet to act on."""
        steps, states = self._steps, self._run.steps
        if all(step.family != name for step in steps):  # `on_service` may name one of the launch's steps
            records = all_records(self._layout)
            if self._run.record.phase != ON_SERVICE or not is_pooled(records[LAUNCH]) or ON_TERMINATE in records:
                return False  # it has served already, with those changes
            steps, states = list(self._plan.sections["steps"]), Store(self._layout, LAUNCH).steps()
        named = [state for step, state in zip(steps, states) if step.family == name]
        return any(state.changed or self._shared.earlier.is_news_to(follower, state.name) for state in named)

    @contextlib.contextmanager
    def _despite_errors(self, *, always: bool = False) -> Iterator[None]:
        try:
            yield
        except (AgentError, OSError) as error:
            if not (always or self._run.phase.best_effort):
                raise
            self.error = self.error or explain(error, "step_failed")


def _pending(step: Step) -> StepState:
    """A name that was made from the step's text may hold a secret."""
    return StepState(SECRETS.mask(step.name) if step.has_default_name else step.name, step.kind)


def _version_of(path: str) -> object:
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns


def _has_always(steps: list[Step]) -> bool:
    return any(step.always for step in steps)
