"""One run's work: its config, then its steps. It records what happens, and leaves the verdict to the runner."""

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
from agent.engine.execution import Execution
from agent.engine.health_values import renew
from agent.engine.items import Lists
from agent.engine.limits import Limits
from agent.engine.lookahead import start_downloads
from agent.engine.partial_run import leave_out
from agent.engine.prefetch import Prefetcher
from agent.engine.preparation import Preparation
from agent.engine.schedule import Schedule
from agent.engine.shared import Shared
from agent.engine.values import Values
from agent.engine.wrap_up import note_fingerprint, write_evidence_line
from agent.errors import AgentError, explain
from agent.host.anchor import Anchor
from agent.host.cloud_init import CloudInit
from agent.logs import console, log, open_log
from agent.promise.changes import EarlierChanges
from agent.promise.life import is_pooled
from agent.promise.phases import LAUNCH, LAUNCH_HOOK, ON_SERVICE, ON_TERMINATE
from agent.promise.record import StepState
from agent.promise.verdict import is_due
from agent.provision.instance_store import note_directories
from agent.redaction import SECRETS
from agent.signals.codedeploy import remove_markers
from agent.state.cfn_signals import note_run
from agent.state.exported import keep_mentioned
from agent.state.health import with_renewed_values
from agent.state.run import Run
from agent.state.store import Store, all_records
from agent.steps.own_signals import own_failure
from agent.userdata import account
from agent.userdata.findings import error_of, failures_among

_NEVER_READ = object()


class Engine:
    """`rehearse` replaces the three types below, and overrides some of the public methods."""

    scope_type: type[Scope] = Scope
    preparation_type: type[Preparation] = Preparation
    execution_type: type[Execution] = Execution

    def __init__(self, run: Run, aws: Aws, limits: Limits, before_command: Callable[[], None]) -> None:
        self.is_planned = False
        self.error: AgentError | None = None  # The first error that did not stop the work, as in a drain.

        self._run = run
        self._limits = limits
        self._layout = run.machine.layout
        self._scope = self.scope_type(aws, run.request.vars, limits.deadline, run.record.termination)
        self._preparation = self.preparation_type(run, self._scope, limits)
        self._shared = Shared(
            run=run,
            limits=limits,
            scope=self._scope,
            values=Values(run, self._scope),
            env=self._preparation.env,
            prefetcher=Prefetcher(aws, self._layout.state / "staging" / run.record.phase),
            lists=Lists(run),
            earlier=run.request.earlier.changes or EarlierChanges(),
            missing_env=self._preparation.missing_env,
            before_command=before_command,
            after_step=self._restore_log,
            has_changed=self._has_changed,
        )
        self._logs = Anchor(self._layout.logs)
        self._plan = Plan({}, {})
        self._steps: list[Step] = []
        self._on_service = range(0)  # Indexes into the steps.
        self._schedule: Schedule | None = None
        self._config_version: object = _NEVER_READ  # Of the file, as last read while cloud-init was awaited.

    @property
    def has_failed(self) -> bool:
        return self._schedule is None or self._schedule.has_failed

    def await_cloud_init(self) -> None:
        """Run only the step that awaits cloud-init. Meanwhile the config says who listens, and for how long."""
        self._adopt_new_config()
        if self._run.request.refusal:
            return

        self._steps = [agenda.cloud_init_step(self._run)]
        self._shared.meanwhile = self._adopt_new_config
        schedule = self._plan_steps()
        schedule.run(range(len(self._steps)))
        self._limits.suspend_if_stopping()

    def read_config(self) -> None:
        """Read the config. Its listeners are stored even if it proves invalid, or the run is refused."""
        if not self._run.phase.sections:
            return
        note_run(self._run)
        self._plan = self._preparation.plan()
        keep_mentioned(self._run, self._all_options())
        self._shared.values.hide_literals(self._plan)
        lookup_errors = list(self._preparation.missing_env.values())
        self.error = lookup_errors[0] if lookup_errors else None
        remove_markers(self._run)

    def run_steps(self) -> None:
        """Plan all the steps, and run those that come before `on_service`."""
        run = self._run
        if run.request.refusal:
            return
        if not run.phase.sections:
            self.is_planned = True
            return

        self._check_room_for_verdict()
        if run.record.phase == LAUNCH:
            agenda.note_later_phases(run, self._plan)
        self._shared.values.restore(self._limits.deadline)
        try:
            self._set_deadline()
        except (AgentError, OSError) as error:
            if not run.phase.best_effort:
                raise
            self._keep_error(error)

        main, on_service = agenda.agenda_of(run, self._plan)
        self._steps = main + on_service
        self._on_service = range(len(main), len(self._steps))
        schedule = self._plan_steps()
        self.is_planned = True
        self._check_not_powering_off()

        self.begin_downloads(main)
        self._batch_lookups()
        schedule.run(range(len(main)))

        if run.record.phase == LAUNCH and not self.has_failed:
            health = self.health_settings()
            if health:
                run.watch(health=health)
        elif run.record.phase == ON_SERVICE and not self.has_failed:
            self._renew_health_values()

    def run_on_service(self) -> bool:
        """Run the steps of `on_service`, and tell whether there were any."""
        if self._schedule:
            self._schedule.run(self._on_service)
        return bool(self._on_service)

    def skip_on_service(self, why: str) -> None:
        if self._schedule:
            self._schedule.skip(self._on_service, why)

    def close(self) -> None:
        """Do what is left before the verdict, however the steps have ended."""
        console.show_live("")
        self._shared.prefetcher.close()
        self._shared.values.save()
        with self._keeping_errors():
            self._account_for_userdata()
        if self._layout.instance_store.exists() and not self.has_failed:
            with self._keeping_errors():
                note_directories(self._layout)  # A script may have changed their owners.

    def wrap_up(self) -> None:
        """Do what comes after the signals."""
        fingerprint = self.record_fingerprint()
        write_evidence_line(self._run, self._scope, fingerprint)

    def record_fingerprint(self) -> str:
        if self._schedule is None or not self._preparation.has_config:
            return ""
        return note_fingerprint(self._run, self._plan, self._preparation.documents, self._scope)

    def health_settings(self) -> dict[str, Any] | None:
        evaluation = Evaluation(self._scope, self._limits.deadline)
        return agenda.health_of(self._run, self._plan, self._shared.env, evaluation)

    def begin_downloads(self, steps: list[Step]) -> None:
        states = list(self._run.steps)

        def start() -> None:
            try:
                start_downloads(steps, states, self._scope, self._shared.prefetcher, self._limits.deadline)
            except Exception:  # Each step can fetch for itself.
                log.debug("prefetch_error", exc_info=True)

        with contextlib.suppress(RuntimeError):  # No thread can be started.
            self._run.machine.in_background(start)

    def _renew_health_values(self) -> None:
        """A secret may have been rotated while the instance was out of service."""
        settings = self._run.request.watch.health
        if not settings:
            return
        launch_store = Store(self._layout, LAUNCH)
        evaluation = Evaluation(self._scope, self._limits.deadline)
        try:
            renew(launch_store, settings, self._plan, self._shared.env, evaluation)
        except AgentError as error:  # The check may well pass with the launch's values.
            log.warning("health_lookup_failed", error=error.message)
        self._run.watch(health=with_renewed_values(launch_store, settings))

    def _adopt_new_config(self) -> None:
        """Take the listeners and the deadline from the config, at first and whenever cloud-init has written it."""
        run = self._run
        source = run.request.config_source(self._layout)
        path, _, _checksum = source.partition("#sha256=")
        version = _file_version(path)
        if version == self._config_version:
            return
        self._config_version = version

        reader = type(self)(run, self._scope.aws, self._limits, self._shared.before_command)
        with contextlib.suppress(AgentError):  # What is wrong with it counts only once cloud-init has ended.
            reader.read_config()
            reader._set_deadline()
        run.allow_until(self._limits.kill_at(overtime=False))

    def _all_options(self) -> list[object]:
        """The options of the health check, and of every step that this run may do."""
        options: list[object] = [self._plan.settings.get("health")]
        for section in self._run.phase.sections:
            options.extend(step.options for step in self._plan.sections.get(section, ()))
        return options

    def _check_room_for_verdict(self) -> None:
        """The reserve is spent only on a verdict. If it is gone, an earlier boot could not store its own."""
        run = self._run
        if run.unstored or run.phase.best_effort:
            return
        if not run.store.has_reserve():
            raise AgentError("state_unwritable", "the disk filled up before the last boot ended")

    def _check_not_powering_off(self) -> None:
        run = self._run
        is_powering_off = run.record.powers_off and run.machine.is_stopping()
        has_steps_left = any(is_due(step) for step in run.steps)
        if is_powering_off and has_steps_left and not self.has_failed:
            raise AgentError(
                "powered_off",
                "the userdata powered the host off before the launch's steps could run",
                "take the power-off out of the userdata",
            )

    def _set_deadline(self) -> None:
        # The default comes first, as the config's own deadline may need a lookup, which can fail.
        self._limits.allow(agenda.default_seconds(self._run))
        evaluation = Evaluation(self._scope, self._preparation.lookup_deadline())
        self._limits.allow(agenda.allowed_seconds(self._run, self._plan, evaluation))

    def _plan_steps(self) -> Schedule:
        """Store the list of steps, or take up the stored one."""
        run = self._run
        states = [_pending_state(step) for step in self._steps]
        if run.request.part:
            states = leave_out(run.request.part, run.request.earlier, self._steps, states, self._shared.values)

        has_always_steps = any(step.always for step in self._steps)
        run.plan(states, self._limits.kill_at(overtime=has_always_steps))
        if run.unstored:
            raise run.unstored

        self._logs.hold()
        self._schedule = Schedule(self._shared, self._steps, self.execution_type)
        return self._schedule

    def _batch_lookups(self) -> None:
        unread_vars = {name: value for name, value in self._scope.declared.items() if name not in self._scope.known}
        names = [step.name for step in self._steps]
        self._shared.batches = dict(zip(names, batches(self._steps, unread_vars)))

    def _account_for_userdata(self) -> None:
        """Raise if the userdata has failed so far. A launch that awaits cloud-init has a step for most of that."""
        run = self._run
        if run.phase.hook != LAUNCH_HOOK:
            return
        findings = []
        if run.record.phase == LAUNCH and not run.request.after_cloud_init:
            findings = account.findings_so_far(run.record, run.request, CloudInit(self._layout))

        if self.has_failed:
            # An error before the run may be the cause of the run's own, so it is kept as a warning.
            account.keep_warnings(run, [finding._replace(is_failure=False) for finding in findings])
            return

        account.keep_warnings(run, findings)
        failures = failures_among(findings)
        if failures:
            raise error_of(failures)
        failures = own_failure(run, self._scope.aws, self._limits.deadline)
        if failures:
            raise error_of(failures, "step_failed")

    def _restore_log(self) -> None:
        """A step may have deleted the agent's logs, or mounted a disk over them."""
        with contextlib.suppress(OSError):
            has_moved = self._logs.carry_over()
            if has_moved or not self._layout.agent_log.exists():
                open_log(self._layout.agent_log)

    def _has_changed(self, follower: str, name: str) -> bool:
        """Whether the step `name` has made a change that the step `follower` is yet to act on."""
        steps = self._steps
        states = self._run.steps
        is_in_this_run = any(step.family == name for step in steps)
        if not is_in_this_run:  # `on_service` may name one of the launch's steps.
            if not self._is_first_time_in_service():
                return False  # The instance has served already, with those changes.
            steps = list(self._plan.sections["steps"])
            states = Store(self._layout, LAUNCH).steps()

        named_states = [state for step, state in zip(steps, states) if step.family == name]
        return any(state.changed or self._shared.earlier.is_news_to(follower, state.name) for state in named_states)

    def _is_first_time_in_service(self) -> bool:
        """Whether this run takes the instance out of the warm pool into which it was launched."""
        records = all_records(self._layout)
        if self._run.record.phase != ON_SERVICE:
            return False
        return is_pooled(records[LAUNCH]) and ON_TERMINATE not in records

    @contextlib.contextmanager
    def _keeping_errors(self) -> Iterator[None]:
        try:
            yield
        except (AgentError, OSError) as error:
            self._keep_error(error)

    def _keep_error(self, error: Exception) -> None:
        """The work goes on, and the run fails for the first such error."""
        if self.error is None:
            self.error = explain(error, "step_failed")


def _pending_state(step: Step) -> StepState:
    if step.has_default_name:  # That is made from the step's text, which may hold a secret.
        return StepState(SECRETS.mask(step.name), step.kind)
    return StepState(step.name, step.kind)


def _file_version(path: str) -> object:
    """A value that changes whenever the file is written. It is None if there is no such file."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
