"""The watcher: gives a runner to each run that needs one, and starts each later phase when its time comes.

It polls only IMDS, and never loads boto3 or the config: each phase is a runner of its own, with its own guard.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from agent.aws.instance import parse_time, read_notice
from agent.engine.limits import TERMINATION
from agent.errors import AgentError
from agent.host import systemd
from agent.logs import log
from agent.promise import bounds, life
from agent.promise.group import Target, target_of
from agent.promise.life import Move, Notice
from agent.promise.phases import CFN_INIT, HEALTH, LAUNCH, ON_BOOT, ON_SERVICE, ON_TERMINATE, PHASES
from agent.promise.record import RUNNING, Record
from agent.promise.standing import DELIVER, FAIL, TAKE_UP, Role, Standing, action
from agent.run.entry import enter
from agent.run.parts import Parts
from agent.state.look import look
from agent.state.reasons import reason_of
from agent.state.request import Request
from agent.watch.doubt import Doubt
from agent.watch.health import HealthMonitor

if TYPE_CHECKING:
    import subprocess

SOON_SECONDS = 1


class Watcher:
    def __init__(self, parts: Parts, *, stays: bool) -> None:
        """Unless it `stays`, another watcher has the lock, and this one only finishes what is unfinished."""
        self._parts, self._machine, self._stays = parts, parts.machine, stays
        self._stores = {phase: parts.store(phase) for phase in PHASES if phase not in CFN_INIT}
        self._imds, self.doubt = parts.imds(), Doubt(parts.machine)
        self._records: dict[str, Record] = {}
        self._request = Request()
        self._runners: dict[str, subprocess.Popen[bytes]] = {}
        self._started_at: dict[str, float] = {}
        self._notice: Notice | None = None
        self._spot: str | None = None
        self._monitor: HealthMonitor | None = None
        self._is_awaited = False  # some run is between two owners
        self._trouble = ""

    def try_look(self) -> float | None:
        """A host may be out of memory or processes for a while. The unit would take our exit 1 for a verdict."""
        try:
            pause, self._trouble = self.look(), ""
        except (OSError, MemoryError, RuntimeError) as error:  # the last is a thread that could not start
            if repr(error) != self._trouble:
                log.warning("watch_failed", error=str(error))
            pause, self._trouble = bounds.POLL, repr(error)
        return pause

    def look(self) -> float | None:
        """One round. Returns the pause before the next, or None when the watch is over."""
        if self._stores[LAUNCH].is_erased():
            return None
        self._machine.repair()
        self._stays = self._stays and self._machine.watcher().lock.keep()
        is_whole = self._tend_runs()
        self._request = self._stores[LAUNCH].request() or self._request
        watch, move = self._request.watch, None
        is_watching = self._stays and LAUNCH in self._records
        if is_watching and is_whole:
            notice = self._poll() if watch.needed else Notice(self._machine.boot_id(), self._machine.wall_time())
            if move := life.next_move(self._records, watch, notice):
                self._make(move, notice)
            elif watch.health:
                self._mind_health(watch.health, notice)
        if move or self._is_awaited:
            return SOON_SECONDS
        is_busy = self._runners or (is_watching and watch.needed)
        return bounds.POLL * (1 - self._machine.jitter() / 10) if is_busy else None

    def is_newly_needed(self) -> bool:
        request = self._stores[LAUNCH].request() or self._request
        was_needed, self._request = self._request.watch.needed, request
        return self._stays and request.watch.needed and not was_needed

    def _tend_runs(self) -> bool:
        """Tells whether the records show all that is going on."""
        self._runners = {phase: runner for phase, runner in self._runners.items() if runner.poll() is None}
        self._is_awaited, is_whole = False, True
        for phase, store in self._stores.items():
            found, record = look(self._machine, store)
            if not record and self._has_owner(phase):  # a step has deleted it, and its runner will put it back
                self._is_awaited, is_whole = True, False
                continue
            if found is Standing.ABSENT and phase not in self._records:
                continue
            if record and self._is_stale(record):
                continue
            if found is Standing.FOREIGN or (found is Standing.SUSPENDED and not PHASES[phase].resumes):
                self._records.pop(phase, None)  # this boot has its own
                continue
            if record:
                self._records[phase] = record
            elif phase in self._records and self._records[phase].state == RUNNING:
                del self._records[phase]  # a verdict that was seen is still true, whatever became of its file
            if found is Standing.FROZEN:
                self._machine.guard(phase).ensure()
            elif action(Role.RUNNER, found, record) in (TAKE_UP, FAIL, DELIVER) and (record or phase == LAUNCH):
                self._is_awaited = True
                if found is Standing.QUEUED or not self._machine.guard(phase).lock.holder():
                    self._start_runner(phase)
        return is_whole

    def _has_owner(self, phase: str) -> bool:
        last = self._records.get(phase)
        if phase in self._runners:
            return True
        return bool(last and last.state == RUNNING and not last.queued and self._machine.is_alive(last.owner))

    def _is_stale(self, record: Record) -> bool:
        """The disk refused its verdict, and a step has deleted the copy under /run. Its owner will store it again."""
        seen = self._records.get(record.phase)
        if not seen or seen.started_at != record.started_at:
            return False
        return record.state == RUNNING != seen.state and self._machine.is_alive(seen.owner)

    def _start_runner(self, phase: str) -> None:
        """Again and again, if need be: the package may be away for a while, as under pip."""
        now = self._machine.clock.now()
        if phase not in self._runners and now >= self._started_at.get(phase, -SOON_SECONDS) + SOON_SECONDS:
            self._started_at[phase] = now
            self._runners[phase] = self._machine.start("_run", phase, share_output=True)

    def _poll(self) -> Notice:
        machine, before = self._machine, self._notice
        notice = Notice(machine.boot_id(), machine.wall_time())
        try:
            target, spot = read_notice(self._imds, machine.deadline(2), with_spot=self._request.watch.on_terminate)
        except AgentError as error:
            if not before or before.target is not None:  # once an outage, not once a poll
                log.warning("imds_lost", error=str(error))
            self._notice = notice
            return notice
        self._spot = life.spot_notice(self._records, self._spot, spot)
        self._notice = notice = notice._replace(target=target, spot=self._spot)
        if not before or (before.target, before.spot) != (notice.target, notice.spot):
            log.info("watching", target=target or "none", **({"spot": notice.spot} if notice.spot else {}))
            systemd.show_status(f"watching; target state: {target or 'none'}")
        if life.is_pooled(life.latest(self._records)):  # for `status --wait`, which has no network
            self._stores[LAUNCH].remember("target", [machine.clock.now(), target], 0o644)
        if not self._request.listening.lifecycle or target_of(target) is Target.NONE:
            return notice
        return notice._replace(open_hook=self.doubt.open_hook(self._records, target_of(target)))

    def _make(self, move: Move, notice: Notice) -> None:
        known: dict[str, Any] = {} if move.phase == ON_BOOT else {"target": notice.target}
        if move.phase == ON_BOOT and (cut_off := self._stores[ON_BOOT].peek()) and cut_off.state == RUNNING:
            known["boots"] = cut_off.boots + 1  # or a step that reboots would do so for ever
        if move.phase == ON_TERMINATE:
            busy = [run for phase in (LAUNCH, ON_BOOT, ON_SERVICE) if (run := self._records.get(phase))]
            if busy := [run for run in busy if run.state == RUNNING]:  # the drain begins once their steps have stopped
                for run in busy:
                    if not run.queued and run.boot == notice.boot:
                        self._machine.signal(run.owner, TERMINATION)
                return
            known["termination"] = {"cause": move.cause, "notice": notice.spot, "until": parse_time(notice.spot)}
        if self._queue(move.phase, self._request, **known) and PHASES[move.phase].hook:
            self.doubt.settle()

    def _queue(self, phase: str, request: Request, **known: Any) -> bool:
        instance_id = self._records[LAUNCH].instance_id
        number = 1 + max(record.number for record in self._records.values())  # also of one whose file is damaged
        known.update(instance_id=instance_id, number=number, queued=True, handed_over=True)
        run = enter(self._parts, self._stores[phase], Role.STARTER, request, **known).run
        if run:
            run.lock.release()
            log.info("phase_started", phase=phase)
            self._start_runner(phase)
        return bool(run)

    def _mind_health(self, settings: dict[str, Any], notice: Notice) -> None:
        since, has_passed = life.checks_count_from(self._records, notice.boot, self._request.listening.codedeploy)
        is_serving = life.is_serving(self._records, notice)
        if self._monitor and (not is_serving or self._monitor.since != since):
            self._monitor.stop()
            self._monitor = None
        if self._monitor and self._monitor.complaint:  # acted on only after this fresh look at IMDS
            message = f"the health check failed {settings['failures']} times in a row: {self._monitor.complaint}"
            refusal = reason_of(AgentError("unhealthy", message, "read the application's own logs"))
            self._queue(HEALTH, self._request._replace(refusal=refusal))
        elif is_serving and not self._monitor:
            monitor = HealthMonitor(self._parts, settings, since, has_passed)
            monitor.start(self._machine.wake)
            self._monitor = monitor
