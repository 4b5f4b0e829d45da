"""The watcher, which starts each later phase when its time comes.

It works in rounds. In each, the tracker gives a runner to any run that needs one, and the rest depends on `State`.
It polls only IMDS, and never loads boto3 or the config: each phase is a runner of its own, with its own guard.
"""

from __future__ import annotations

import enum
from typing import Any

from agent.aws.instance import parse_time
from agent.engine.limits import TERMINATION
from agent.errors import AgentError
from agent.logs import log
from agent.promise import bounds, health, life
from agent.promise.group import Target, target_of
from agent.promise.life import Move, Notice
from agent.promise.phases import HEALTH, LAUNCH, ON_BOOT, ON_SERVICE, ON_TERMINATE, PHASES
from agent.promise.record import RUNNING, Record
from agent.promise.standing import Role
from agent.run.entry import NewRun, enter
from agent.run.parts import Parts
from agent.state.markers import clear_markers
from agent.state.reasons import reason_of
from agent.state.request import Request
from agent.state.store import PUBLIC
from agent.state.warning import warn
from agent.watch.drain_timer import DrainTimer
from agent.watch.health import HealthMonitor
from agent.watch.missed_hooks import MissedHookFinder
from agent.watch.notices import NoticePoller
from agent.watch.tracker import RunTracker

SOON_SECONDS = 1


class State(enum.Enum):
    # Another watcher has the lock, or there is no launch. It starts no phase, and leaves once its runners have ended.
    FINISHING = enum.auto()
    # A step has deleted a record. It starts no phase until that run's owner has put the record back.
    AWAITING_RECORD = enum.auto()
    # Nothing needs a lasting watch. It starts `on_boot` if that is due, and leaves once its runners have ended.
    BOOT_ONLY = enum.auto()
    # It polls IMDS, starts each phase that falls due, checks the instance's health, and stays.
    WATCHING = enum.auto()


class Watcher:
    def __init__(self, parts: Parts, *, stays: bool) -> None:
        """`stays` says that this process has the watcher's lock."""
        self._parts = parts
        self._machine = parts.machine
        self._has_lock = stays
        self._runs = RunTracker(parts)
        self._launch_store = self._runs.stores[LAUNCH]
        self._notices = NoticePoller(parts)
        self._missed_hooks = MissedHookFinder(parts.machine)
        self._drain_timer = DrainTimer(parts.machine, self._launch_store)
        self._health: HealthMonitor | None = None
        self._request = Request()  # This is the launch's request, as it was last read.
        self._last_error = ""

    def run(self) -> None:
        """Do round after round, until there is nothing left to watch."""
        while True:
            pause = self._try_round()
            if pause is None:
                return
            self._machine.nap(pause)

    def run_round(self) -> float | None:
        """Do one round. Return the pause before the next, or None when the watch is over."""
        if self._launch_store.is_erased():
            return None

        self._machine.repair()
        if self._has_lock:
            self._has_lock = self._machine.watcher().lock.keep()
        self._runs.refresh()
        self._read_request()

        state = self._state()
        move = None
        if state is State.WATCHING:
            move = self._act_on(self._poll())
        elif state is State.BOOT_ONLY:
            move = self._act_on(self._notices.blank())

        if move or self._runs.is_owner_missing or self._runs.is_record_missing:
            return SOON_SECONDS
        if state is State.WATCHING or self._runs.has_runners:
            # Up to a tenth is taken off, so that instances do not poll in step.
            share_taken_off = self._machine.jitter() / 10
            return bounds.POLL * (1 - share_taken_off)
        return None

    def note_gap(self) -> None:
        """Note that the watch was interrupted, so a hook may have opened unseen."""
        self._missed_hooks.note_gap()

    def is_newly_needed(self) -> bool:
        """Tell whether the launch has asked for a lasting watch since the last round."""
        was_needed = self._request.watch.needed
        self._read_request()
        return self._has_lock and self._request.watch.needed and not was_needed

    def _state(self) -> State:
        if not self._has_lock or LAUNCH not in self._runs.records:
            return State.FINISHING
        if self._runs.is_record_missing:
            return State.AWAITING_RECORD
        if not self._request.watch.needed:
            return State.BOOT_ONLY
        return State.WATCHING

    def _try_round(self) -> float | None:
        """Outlast a host that is out of memory or processes for a while. The unit would take exit 1 for a verdict."""
        try:
            pause = self.run_round()
        except (OSError, MemoryError, RuntimeError) as error:  # A thread that cannot start raises RuntimeError.
            if repr(error) != self._last_error:
                log.warning("watch_failed", error=str(error))
            self._last_error = repr(error)
            return bounds.POLL

        self._last_error = ""
        return pause

    def _read_request(self) -> None:
        self._request = self._launch_store.request() or self._request

    def _poll(self) -> Notice:
        records = self._runs.records
        notice = self._notices.poll(records, with_spot=self._request.watch.heeds_spot)
        if notice.target is None:
            # However short the outage is, a visit to a pool of running instances may be shorter.
            self._missed_hooks.note_gap()
            # A drain that is waiting for its hook needs nothing more of IMDS.
            wait = self._drain_timer.wait
            return notice._replace(target=wait.target) if wait else notice

        if life.is_pooled(life.latest(records)):
            # `status --wait` uses no network, so it learns from this note that the instance is still in the pool.
            self._launch_store.remember("target", [self._machine.clock.now(), notice.target], PUBLIC)

        target = target_of(notice.target)
        if not self._request.listening.lifecycle or target is Target.NONE:
            return notice
        open_hook = self._missed_hooks.poll(records, target)
        return notice._replace(open_hook=open_hook)

    def _act_on(self, notice: Notice) -> Move | None:
        """Start the phase that is due, or else see to the health check. Return the move that was due, if any."""
        watch = self._request.watch
        if life.is_marker_outdated(self._runs.records, notice):
            clear_markers(self._machine, self._request)

        move = life.next_move(self._runs.records, watch, notice)
        if self._must_drain_wait(move, notice):
            move = None
        if not move:
            if watch.health:
                self._tend_health(watch.health, notice)
            return None

        if move.phase == ON_BOOT:
            self._start_on_boot()
        elif move.phase == ON_SERVICE:
            self._start_on_service(notice)
        elif move.phase == ON_TERMINATE:
            self._start_drain(move.cause, notice)
        else:
            self._start_phase(move.phase, self._request, target=notice.target or "")
        return move

    def _must_drain_wait(self, move: Move | None, notice: Notice) -> bool:
        """Tell whether the move is a drain whose hook is yet to open. Runs that it overtakes are stopped meanwhile."""
        if not move or move.phase != ON_TERMINATE:
            if notice.target is not None:
                self._drain_timer.stop(self._runs.records)
            return False

        request = self._request
        may_have_hook = request.listening.lifecycle and not request.flags.report_only
        is_urgent = bool(notice.spot or notice.open_hook)
        if not may_have_hook or not request.watch.on_terminate or is_urgent:
            return False
        if self._runs_before_drain():  # `_start_drain` stops those first, and begins nothing in this round.
            return False

        self._missed_hooks.stop_asking()  # It would ask about the same hook.
        return not self._drain_timer.has_run_out(self._runs.records, notice.target or "")

    def _start_on_boot(self) -> None:
        # The boots of an interrupted run are counted on, or a step that reboots would do so for ever.
        boots = 1
        last_run = self._runs.stores[ON_BOOT].peek()
        if last_run and last_run.state == RUNNING:
            boots = last_run.boots + 1
        self._start_phase(ON_BOOT, self._request, boots=boots)

    def _start_on_service(self, notice: Notice) -> None:
        # The run removes the markers too, but only once its runner has started.
        clear_markers(self._machine, self._request)
        refusal = self._request.refusal or life.why_refuse_service(self._runs.records)
        if self._request.after_cloud_init:
            self._machine.hold_shutdowns()  # The userdata may power off before the run's runner has started.
        self._start_phase(ON_SERVICE, self._request._replace(refusal=refusal), target=notice.target or "")

    def _start_drain(self, cause: str, notice: Notice) -> None:
        """Runs that are still at work are told to stop first, and the drain then begins in a later round."""
        unfinished = self._runs_before_drain()
        if unfinished:
            for record in unfinished:
                if not record.queued and record.boot == notice.boot:
                    self._machine.signal(record.owner, TERMINATION)
            return

        termination = {"cause": cause, "notice": notice.spot, "until": parse_time(notice.spot)}
        warning = self._drain_timer.warning()
        self._start_phase(
            ON_TERMINATE, self._request, target=notice.target or "", termination=termination, warning=warning
        )

    def _runs_before_drain(self) -> list[Record]:
        unfinished = []
        for phase in (LAUNCH, ON_BOOT, ON_SERVICE):
            record = self._runs.records.get(phase)
            if record and record.state == RUNNING:
                unfinished.append(record)
        return unfinished

    def _start_phase(
        self,
        phase: str,
        request: Request,
        *,
        target: str = "",
        boots: int = 1,
        termination: dict[str, Any] | None = None,
        warning: str = "",
    ) -> None:
        """Queue a new run, and start its runner. If the phase's last run is in the way, a later round tries again."""
        # The number comes from the remembered records, which include any whose file is now damaged.
        records = self._runs.records
        number = 1 + max(record.number for record in records.values())

        new_run = NewRun(
            number=number,
            instance_id=records[LAUNCH].instance_id,
            target=target,
            boots=boots,
            termination=termination,
            queued=True,
        )
        entry = enter(self._parts, self._runs.stores[phase], Role.STARTER, request, new_run=new_run)
        if not entry.run:
            return

        if warning:
            warn(entry.run, "phase_warning", warning, phase=phase)
        entry.run.lock.release()
        log.info("phase_started", phase=phase)
        self._runs.start_runner(phase)
        if PHASES[phase].hook:
            self._missed_hooks.stop_asking()

    def _tend_health(self, settings: dict[str, Any], notice: Notice) -> None:
        """Keep a monitor going while the instance serves. Its finding is acted on only here, after a fresh poll."""
        records = self._runs.records
        start = health.checks_count_from(records, notice.boot, self._request.listening.codedeploy)
        is_serving = health.is_serving(records, notice)

        if self._health and (not is_serving or self._health.since != start.since):
            self._health.stop()
            self._health = None
        if not is_serving:
            return

        if not self._health:
            # The monitor is kept only once its thread has started.
            monitor = HealthMonitor(self._parts, settings, start)
            monitor.start(on_problem=self._machine.wake)
            self._health = monitor
        elif self._health.problem:
            self._report_unhealthy(settings["failures"], self._health.problem)

    def _report_unhealthy(self, failures: int, problem: str) -> None:
        """Start a run that can only fail. Its signals upload the evidence and remove the instance."""
        message = f"the health check failed {failures} times in a row: {problem}"
        reason = reason_of(AgentError("unhealthy", message, "read the application's own logs"))
        self._start_phase(HEALTH, self._request._replace(refusal=reason))
