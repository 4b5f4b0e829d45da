"""The runner: does a run's steps while it keeps the guard alive and the hook open, then settles."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from pathlib import Path
from typing import Any, Callable

from agent import __version__
from agent.config.batching import batches
from agent.config.plan import Plan
from agent.config.scope import Evaluation, Scope
from agent.config.settings import DEFAULT_DEADLINE
from agent.deadline import Deadline
from agent.durations import show_duration
from agent.engine import agenda as phases
from agent.engine.execution import Suspended, Workshop, suspend_if_stopping
from agent.engine.fingerprint import note_fingerprint
from agent.engine.lookahead import start_downloads
from agent.engine.prefetch import Prefetcher
from agent.engine.preparation import Preparation, source_of
from agent.engine.schedule import Schedule
from agent.engine.values import Values
from agent.errors import AgentError, Stopped, explain
from agent.host import files, process, systemd
from agent.host.identity import ProcessId, boot_id
from agent.logs import console, log, start_logging
from agent.redaction import SECRETS, public_url
from agent.run.background import Companion
from agent.run.contact import Contact, in_background
from agent.run.rehearsed import RehearsedScope
from agent.run.settle import FROZEN_DELIVERY_SECONDS, reason_for_orphan, settle
from agent.run.start import PATIENCE_SECONDS
from agent.state.ledger import Ledger
from agent.state.record import HEALTH, LAUNCH, ON_BOOT, ON_TERMINATE, RELEASE, RUNNING, Reason, Record, StepState
from agent.state.request import restore_environment
from agent.state.store import Store, all_records
from agent.state.view import RUNNER_DIED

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
        self._contact = Contact(ledger, guard)
        self._deadline, self._overtime, self._patience = Deadline(), Deadline(), Deadline()
        self._origin = ledger.record.origin
        self._note_fingerprint: Callable[[], None] = lambda: None

    def run(self) -> Record:
        ledger, reason = self._ledger, None
        self._handle_signals()
        in_background(self._keep_company)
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
        settle(ledger, self._contact.aws, self._contact.discovery, reason, self._patience.at_most(PATIENCE_SECONDS))
        self._contact.end()
        self._contact.aftercare.leave_watcher()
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
        self._contact.begin()
        try:
            self._take_up()
            reason = self._work()
        except Suspended:
            raise
        except Exception as error:
            log.debug("run_error", exc_info=not isinstance(error, AgentError))
            reason = ledger.request.refusal or Reason.of(explain(error, "internal_error"))
        self._contact.configured.set()
        # Even a failure waits for a late IMDS, or the instance could be powered off with no one told.
        unknown = self._contact.identity_error(self._deadline)
        return reason or (Reason.of(unknown) if unknown else None)

    def _take_up(self) -> None:
        """Make the record ours, with the run's clock standing where the last boot left it."""
        ledger, record = self._ledger, self._ledger.record
        config = "<stdin>" if source_of(ledger) == "-" else public_url(source_of(ledger))
        changes: dict[str, Any] = {"config": config, "owner": ProcessId.of(os.getpid()), "queued": False}
        spent = 0.0
        if record.boot != (boot := boot_id(ledger.layout)):
            steps = ledger.store.known_steps()
            spent = max([record.seconds, *((step.started or 0) + step.seconds for step in steps)])
            changes.update(boot=boot, boots=record.boots + 1, origin=time.monotonic() - spent)
        self._origin = changes.get("origin", record.origin)
        # Until the config says, which may be longer than the default.
        ledger.update(kill_at=self._limit(ledger.request.deadline or spent + DEFAULT_DEADLINE), **changes)
        systemd.notify("READY=1")
        log.info("run_resumed" if "boots" in changes else "run_started", config=config, version=__version__)

    def _limit(self, seconds: float) -> float:
        """Set the run's deadline. Returns when the guard should take us for frozen, but for `always` steps."""
        left = self._origin + seconds - time.monotonic()
        why = Stopped(
            "deadline_exceeded",
            f"the run passed its deadline of {show_duration(seconds)}",
            "find the slow step with `bootstrap-agent status --timings`, or raise the deadline",
        )
        self._deadline.reset(left, why)
        self._overtime.reset(left + OVERTIME_SECONDS, why)
        return time.monotonic() + max(0, left) + GRACE_SECONDS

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
        scope = scope_type(self._contact.aws, ledger.request.vars, self._deadline, record.termination)
        preparation = Preparation(ledger, self._contact.aws, scope, self._deadline, self._limit)
        plan = preparation.plan()
        if ledger.request.refusal:
            return ledger.request.refusal
        if ledger.write_error or not ledger.has_reserve():  # it is given up only to store a verdict
            raise ledger.write_error or AgentError("state_unwritable", "the disk filled up before the last boot ended")
        if record.phase == LAUNCH:
            self._prepare_launch(plan)
        self._contact.configured.set()
        self._note_fingerprint = lambda: note_fingerprint(ledger, plan, preparation.documents, scope)
        values = Values(ledger, scope)
        values.restore(self._deadline)
        prefetcher = Prefetcher(self._contact.aws, ledger.layout.state / "staging" / record.phase)
        try:
            shop = Workshop(
                ledger, scope, values, preparation.env, prefetcher, self._contact.before_command, lambda name: False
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
        ledger.update_watch(**phases.watch_of(plan))

    def _run_steps(self, plan: Plan, shop: Workshop) -> Reason | None:
        ledger = self._ledger
        evaluation = Evaluation(shop.scope, self._deadline)
        steps, serving_from, seconds = phases.agenda(ledger.record.phase, plan, ledger.request, evaluation)
        states = ledger.open_journal([StepState(step.name, step.kind) for step in steps])
        if ledger.write_error:
            raise ledger.write_error
        early = [] if ledger.layout.rehearsal == "show" else steps[:serving_from]  # showing leaves the web alone
        in_background(lambda: start_downloads(early, list(states), shop.scope, shop.prefetcher, self._deadline))
        overtime = OVERTIME_SECONDS * any(step.always for step in steps)
        ledger.update(kill_at=self._limit(seconds) + overtime, planned=True)
        schedule = Schedule(shop, steps, states, self._deadline, self._overtime)
        shop.has_changed = _change_finder(ledger, schedule)
        unread = {name: value for name, value in shop.scope.declared.items() if name not in shop.scope.known}
        shop.batches = {step.name: batch for step, batch in zip(steps, batches(steps, unread))}
        schedule.run(range(serving_from))
        if ledger.record.phase == LAUNCH:
            self._learn_destination()
            if not schedule.failure and (health := phases.health_of(plan, shop.env, evaluation)):
                ledger.update_watch(health=health)
        elif ledger.record.phase == ON_BOOT and self._contact.comes_from_pool_unseen(self._deadline):
            ledger.update(target="Warmed:")
        for index in range(serving_from, len(steps)) if ledger.record.warmed else ():
            schedule.skip(index, "it runs when the instance leaves the warm pool")
        schedule.run(range(serving_from, len(steps)))
        if ledger.layout.instance_store.exists() and not schedule.failure:
            from agent.provision.instance_store import note_directories

            note_directories(ledger.layout)  # a script may have changed their owners
        return schedule.failure

    def _learn_destination(self) -> None:
        """As late as can be, and once: the steps that follow and the signals must agree on it."""
        if not self._ledger.record.target and not self._contact.identity_error(self._deadline):
            self._ledger.update(target=self._contact.discovery.destination(Deadline(6)))
        if self._ledger.record.warmed:  # stored before CONTINUE, after which the group may stop us at any moment
            self._ledger.update_watch(group=True)

    def _keep_company(self) -> None:
        while self._ledger.record.owes:
            time.sleep(0.5)
            if self._ledger.record.owes:
                self._guard.ensure()
                self._contact.aftercare.keep_watcher()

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
            records = all_records(ledger.layout)
            has_served = not records[LAUNCH].warmed or ON_TERMINATE in records
            states = [] if has_served else Store(ledger.layout, LAUNCH).steps()
        return any(state.changed for state in states if state.name == name)

    return has_changed
