"""The runner: does a run's steps while it keeps the guard alive and the hook open, then settles."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
from pathlib import Path
from typing import Callable

from agent import __version__
from agent.aws import imds
from agent.aws.connection import Aws
from agent.config.batching import batches
from agent.config.plan import Plan
from agent.config.scope import IMDS_SECONDS, Evaluation, Scope
from agent.config.settings import DEFAULT_DEADLINE
from agent.deadline import Deadline
from agent.durations import show_duration
from agent.errors import AgentError, Stopped, explain
from agent.host import files, process, systemd
from agent.host.identity import ProcessId, boot_id
from agent.logs import console, log, start_logging
from agent.redaction import SECRETS, public_url
from agent.run import phases
from agent.run.aftercare import Aftercare
from agent.run.background import Companion
from agent.run.execution import Suspended, Workshop, suspend_if_stopping
from agent.run.fingerprint import note_fingerprint
from agent.run.lookahead import start_downloads
from agent.run.preparation import Preparation, source_of
from agent.run.rehearsed import RehearsedScope
from agent.run.schedule import Schedule
from agent.run.settle import FROZEN_DELIVERY_SECONDS, reason_for_orphan, settle
from agent.run.start import PATIENCE_SECONDS
from agent.run.values import Values
from agent.signals.discovery import Discovery
from agent.signals.lifecycle import send_heartbeats
from agent.state.ledger import Ledger
from agent.state.record import CFN_INIT, HEALTH, LAUNCH, LIFE, ON_SERVICE, RELEASE, RUNNING, Reason, Record, StepState
from agent.state.request import restore_environment
from agent.state.store import Store, Unreadable
from agent.state.view import RUNNER_DIED
from agent.steps.prefetch import Prefetcher

MOST_BOOTS = 5
OVERTIME_SECONDS = 60  # for `always` steps
# How long past its deadline a runner may take to stop its steps and decide, before it counts as frozen.
GRACE_SECONDS = 12


def carry_on(ledger: Ledger, guard: Companion) -> Record:
    """Do whatever the run still needs. The caller holds its lock."""
    start_logging(ledger.layout.agent_log, phase=ledger.record.phase)
    restore_environment(ledger.request)
    for url in (
        ledger.request.source,
        ledger.request.listening.wait_handle,
        *ledger.request.environment.values(),
    ):
        SECRETS.add_url(url)
    process.protect_from_oom()
    return Runner(ledger, guard).run()


class Runner:
    def __init__(self, ledger: Ledger, guard: Companion) -> None:
        self._ledger, self._guard = ledger, guard
        self._aws = Aws(ledger.layout.runtime)
        self._discovery = Discovery(self._aws, ledger.store.runtime / "found.json")
        self._aftercare = Aftercare(ledger, self._discovery)
        self._deadline, self._overtime = Deadline(), Deadline()
        self._patience, self._working = Deadline(), Deadline()
        self._configured, self._identified, self._loaded = (
            threading.Event(),
            threading.Event(),
            threading.Event(),
        )
        self._imds_error: AgentError | None = None
        self._guard_has_loaded = False
        self._note_fingerprint: Callable[[], None] = lambda: None

    def run(self) -> Record:
        ledger, reason = self._ledger, None
        self._handle_signals()
        _in_background(self._keep_company)
        try:
            if ledger.record.state == RUNNING:
                reason = self._verdict()
                suspend_if_stopping(ledger)
            elif ledger.record.owes:
                ledger.update(owner=ProcessId.of(os.getpid()), kill_at=time.monotonic() + FROZEN_DELIVERY_SECONDS)
        except Suspended:
            log.info("run_suspended", why="the system is shutting down; the next boot goes on with it")
            ledger.update(seconds=ledger.elapsed())
            return ledger.record
        finally:
            console.show_live("")
        systemd.notify("READY=1")
        settle(ledger, self._aws, self._discovery, reason, self._patience.at_most(PATIENCE_SECONDS))
        self._working.cancel(Stopped("", ""))
        self._aftercare.leave_watcher()
        if ledger.record.owes:
            self._guard.wait_until_there()
        self._note_fingerprint()
        return ledger.record

    def _verdict(self) -> Reason | None:
        """Why the run failed, or None."""
        ledger = self._ledger
        record = ledger.record
        is_ours = record.queued and (record.handed_over or record.owner.pid == os.getpid())
        if not is_ours and record.boot == boot_id(ledger.layout):
            return reason_for_orphan(ledger, RUNNER_DIED)
        try:
            self._take_up()
            _in_background(self._meet_aws)
            reason = self._work()
        except Suspended:
            raise
        except Exception as error:
            log.debug("run_error", exc_info=not isinstance(error, AgentError))
            reason = ledger.request.refusal or Reason.of(explain(error, "internal_error"))
        self._configured.set()
        # Even a failure waits for a late IMDS, or the instance could be powered off with no one told.
        while not self._identified.wait(0.05) and not self._deadline.stopped():
            pass
        if not self._identified.is_set():
            self._imds_error = AgentError("imds_unreachable", "IMDS did not answer before the run had to end")
        return reason or (Reason.of(self._imds_error) if self._imds_error else None)

    def _take_up(self) -> None:
        """Make the record ours, with the run's clock standing where the last boot left it."""
        ledger, record = self._ledger, self._ledger.record
        changes = {"config": "<stdin>" if source_of(ledger) == "-" else public_url(source_of(ledger))}
        if record.boot != (boot := boot_id(ledger.layout)):
            steps: list[StepState] = []
            with contextlib.suppress(Unreadable):
                steps = ledger.store.steps() if record.planned else []
            spent = max([record.seconds, *((step.started or 0) + step.seconds for step in steps)])
            ledger.record = record._replace(boot=boot, boots=record.boots + 1, origin=time.monotonic() - spent)
        self._set_deadline(
            ledger.request.deadline or DEFAULT_DEADLINE,
            False,
            owner=ProcessId.of(os.getpid()),
            queued=False,
            **changes,
        )
        systemd.notify("READY=1")
        log.info(
            "run_started" if record.boots == ledger.record.boots else "run_resumed",
            **changes,
            version=__version__,
        )

    def _set_deadline(self, seconds: float, has_always_steps: bool, **changes: object) -> None:
        left = seconds - self._ledger.elapsed()
        why = Stopped(
            "deadline_exceeded",
            f"the run passed its deadline of {show_duration(seconds)}",
            "find the slow step with `bootstrap-agent status --timings`, or raise the deadline",
        )
        self._deadline.reset(left, why)
        self._overtime.reset(left + OVERTIME_SECONDS, why)
        kill_at = time.monotonic() + max(0, left) + OVERTIME_SECONDS * has_always_steps + GRACE_SECONDS
        self._ledger.update(kill_at=kill_at, **changes)

    def _work(self) -> Reason | None:
        ledger, record = self._ledger, self._ledger.record
        if record.phase in (RELEASE, HEALTH):  # these have a verdict to send, and no steps
            return ledger.request.refusal
        if record.boots > MOST_BOOTS:
            raise AgentError(
                "too_many_boots",
                f"the run did not finish in {MOST_BOOTS} boots",
                "look for what reboots the machine",
            )
        scope_type = RehearsedScope if ledger.layout.rehearsal else Scope
        scope = scope_type(self._aws, ledger.request.vars, self._deadline, record.termination)
        preparation = Preparation(ledger, self._aws, scope, self._deadline)
        plan = preparation.plan()
        if ledger.request.refusal:
            return ledger.request.refusal
        if ledger.write_error or not ledger.has_reserve():  # it is given up only to store a verdict
            raise ledger.write_error or AgentError("state_unwritable", "the disk filled up before the last boot ended")
        if record.phase == LAUNCH:
            self._prepare_launch(plan)
        self._configured.set()
        self._note_fingerprint = lambda: note_fingerprint(ledger, plan, preparation.documents, scope)
        values = Values(ledger, scope)
        values.restore(self._deadline)
        prefetcher = Prefetcher(self._aws, ledger.layout.state / "staging" / record.phase)
        try:
            shop = Workshop(
                ledger, scope, values, preparation.env, prefetcher, self._before_command, lambda name: False
            )
            return self._run_steps(plan, shop)
        finally:
            prefetcher.close()
            values.save()

    def _prepare_launch(self, plan: Plan) -> None:
        ledger = self._ledger
        if ledger.request.listening.marker and ledger.layout.rehearsal != "show":
            with contextlib.suppress(OSError):  # one left by another instance must not be believed meanwhile
                files.remove(files.resolve(Path(ledger.request.listening.marker)))
        if (watch := phases.watch_of(plan, ledger.request.watch)) != ledger.request.watch:
            ledger.update_request(watch=watch)

    def _run_steps(self, plan: Plan, shop: Workshop) -> Reason | None:
        ledger = self._ledger
        evaluation = Evaluation(shop.scope, self._deadline)
        steps, serving_from, seconds = phases.agenda(ledger.record.phase, plan, ledger.request, evaluation)
        states = ledger.open_journal([StepState(step.name, step.kind) for step in steps])
        early = [] if ledger.layout.rehearsal == "show" else steps[:serving_from]  # showing leaves the web alone
        _in_background(lambda: start_downloads(early, list(states), shop.scope, shop.prefetcher, self._deadline))
        self._set_deadline(seconds, any(step.always for step in steps), planned=True)
        schedule = Schedule(shop, steps, states, self._deadline, self._overtime)
        shop.has_changed = _change_finder(ledger, schedule)
        unread = {name: value for name, value in shop.scope.declared.items() if name not in shop.scope.known}
        shop.batches = {step.name: batch for step, batch in zip(steps, batches(steps, unread))}
        schedule.run(range(serving_from))
        if ledger.record.phase == LAUNCH:
            self._learn_destination()
            if not schedule.failure and (health := phases.health_of(plan, shop.env, evaluation)):
                ledger.update_request(watch=ledger.request.watch._replace(health=health))
        for index in range(serving_from, len(steps)) if ledger.record.warmed else ():
            schedule.skip(index, "it runs when the instance leaves the warm pool")
        schedule.run(range(serving_from, len(steps)))
        if ledger.layout.instance_store.exists() and not schedule.failure:
            from agent.host.instance_store import note_directories

            note_directories(ledger.layout)  # a script may have changed their owners
        return schedule.failure

    def _learn_destination(self) -> None:
        """As late as can be, and once: the steps that follow and the signals must agree on it."""
        while not self._identified.wait(0.05):
            if self._deadline.stopped():
                return
        if not self._ledger.record.target and not self._imds_error:
            self._ledger.update(target=self._discovery.destination(Deadline(6)))

    def _meet_aws(self) -> None:
        """Beside the first steps: save who we are, load what a signal needs, find the listeners, send heartbeats."""
        ledger, aws = self._ledger, self._aws
        _in_background(self._load_clients)
        try:
            if not imds.is_disabled() and ledger.record.phase not in CFN_INIT:
                instance_id = aws.instance.identity(Deadline(IMDS_SECONDS), fresh=True).id
                if instance_id != ledger.record.instance_id:
                    ledger.update(instance_id=instance_id)
        except AgentError as error:
            self._imds_error = error
        finally:
            self._identified.set()
        if self._imds_error or imds.is_disabled() or ledger.record.phase not in LIFE:
            return
        with contextlib.suppress(AgentError):
            aws.instance.keys(Deadline(3))
        self._discovery.target(Deadline(2))
        if ledger.record.phase in (LAUNCH, ON_SERVICE):
            _in_background(self._find_stack)
        self._configured.wait(5)  # a config that is slow to come must not let the hook time out
        send_heartbeats(ledger, self._discovery, self._working, self._configured, self._aftercare.ask_group)

    def _find_stack(self) -> None:
        self._configured.wait(1)
        listening = self._ledger.request.listening
        if listening.cloudformation and not (listening.stack and listening.resource):
            with contextlib.suppress(AgentError):
                self._discovery.stack(Deadline(10))

    def _load_clients(self) -> None:
        try:
            self._identified.wait(0.2)
            if self._ledger.record.phase in (*LIFE, HEALTH):
                self._aws.load_signal_clients(s3=False)
                self._configured.wait()
                self._aws.load_signal_clients(s3=bool(self._ledger.request.listening.evidence))
        finally:
            self._loaded.set()

    def _before_command(self) -> None:
        if not self._guard_has_loaded:
            self._loaded.wait(20)
            if not self._guard.wait_until_there(loaded=True):
                warning = "the guard did not start, so a kill of the runner would not be signalled"
                self._ledger.warn(warning)
                log.warning("unguarded", detail=warning)
            self._guard_has_loaded = True

    def _keep_company(self) -> None:
        while self._ledger.record.owes:
            time.sleep(0.5)
            if self._ledger.record.owes:
                self._guard.ensure()
                self._aftercare.keep_watcher()

    def _handle_signals(self) -> None:
        def stop(number: int, _frame: object) -> None:
            cause = {signal.SIGUSR1.value: "the instance is being terminated"}.get(number)
            why = Stopped(
                "terminated",
                cause or f"the agent got {signal.Signals(number).name}",
                "" if cause else "find what stopped it",
            )
            if self._ledger.record.state != RUNNING:
                self._patience.cancel(why)  # the guard delivers the rest
            elif self._deadline.stopped() and number == signal.SIGINT:
                self._overtime.cancel(why)
            else:
                self._deadline.cancel(why)
                self._overtime.reset(min(self._overtime.remaining(), OVERTIME_SECONDS), why)

        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
            signal.signal(number, stop)
        signal.signal(signal.SIGHUP, lambda *_: None)  # not SIG_IGN, which every step would inherit


def _change_finder(ledger: Ledger, schedule: Schedule) -> Callable[[str], bool]:
    def has_changed(name: str) -> bool:
        states = schedule.states
        if all(state.name != name for state in states):  # `on_service` may name one of the launch's steps
            states = Store(ledger.layout, LAUNCH).steps()
        return any(state.changed for state in states if state.name == name)

    return has_changed


def _in_background(work: Callable[[], None]) -> None:
    def guarded() -> None:
        try:
            work()
        except Exception:  # these only prepare: whoever needs the result tries again, and reports
            log.debug("background_error", exc_info=True)

    threading.Thread(target=guarded, daemon=True).start()
