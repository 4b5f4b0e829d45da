"""`resume`: finishes what a reboot interrupted, then starts each later phase when its time comes.

It polls only IMDS, and never loads boto3 or the config: each phase is a runner of its own, with its own guard.
"""

from __future__ import annotations

import gc
import json
import os
import random
import select
import signal
import subprocess
import threading
import time
from typing import Any

from agent.aws.imds import Imds
from agent.aws.instance import parse_time
from agent.deadline import Deadline
from agent.errors import AgentError
from agent.host import facts, systemd
from agent.host.identity import boot_id
from agent.host.layout import Layout
from agent.host.locks import Lock
from agent.logs import log, start_logging
from agent.promise import life
from agent.run import background
from agent.run.beginning import begin, prepare_runtime
from agent.run.ownership import drop_foreign_state
from agent.run.start import PATIENCE_SECONDS
from agent.state.ledger import publish, stored_request
from agent.state.record import (
    CFN_INIT,
    HEALTH,
    LAUNCH,
    ON_BOOT,
    ON_SERVICE,
    ON_TERMINATE,
    PENDING,
    PHASES,
    RUNNING,
    Reason,
    Record,
)
from agent.state.request import Request, restore_environment
from agent.state.store import Store, Unreadable
from agent.watch.health import HealthMonitor
from agent.watch.required import fail_if_never_run

POLL_SECONDS = 5  # as AWS advises for Spot notices


def resume(layout: Layout) -> Record | None:
    """Returns the launch's record once there is nothing left to watch."""
    not_a_launch = facts.why_not_a_launch(layout)
    prepare_runtime(layout)
    launch = Store(layout, LAUNCH)
    if request := stored_request(launch):
        restore_environment(request)
    # The unit is ready only after this, so that CodeDeploy's agent never sees a baked-in marker.
    # A late IMDS must not hold up the whole boot, though.
    impatience = threading.Timer(10, systemd.notify, ["READY=1"])
    impatience.start()
    try:
        drop_foreign_state(layout)
    finally:
        impatience.cancel()
        systemd.notify("READY=1")
    is_alone = background.watcher_of(layout).lock.acquire(1)
    if is_alone and not launch.has_begun():
        fail_if_never_run(layout, not_a_launch)
    if launch.has_begun():
        start_logging(layout.agent_log, process="watcher")
        publish(layout)  # a power cut may have come between a record and this copy of it
    Watcher(layout, stays=is_alone).run()
    patience = Deadline(PATIENCE_SECONDS)
    while (record := launch.peek()) and _is_with_guard(record) and not patience.stopped():
        time.sleep(0.1)
    return record


def _is_with_guard(record: Record) -> bool:
    if record.state == RUNNING:
        return not record.owner.alive() and not systemd.is_stopping()
    return any(signal.state == PENDING and not signal.detail for signal in record.signals)


class Watcher:
    def __init__(self, layout: Layout, *, stays: bool) -> None:
        self._layout, self._stays = layout, stays
        self._stores = {phase: Store(layout, phase) for phase in PHASES if phase not in CFN_INIT}
        self._imds, self._boot = Imds(), boot_id(layout)
        self._runners: dict[str, subprocess.Popen[bytes]] = {}
        self._revived: dict[tuple[str, int], background.Companion] = {}  # each with its guard
        self._request = Request()
        self._notice: life.Notice | None = life.Notice()
        self._monitor: HealthMonitor | None = None
        self._unhealthy = self._trouble = ""

    def run(self) -> None:
        gc.set_threshold(700)  # start-up is over, and garbage must not pile up between polls
        wake, waker = os.pipe()
        os.set_blocking(waker, False)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGHUP):  # a runner has ended; or someone wants a look now
            signal.signal(number, lambda *_: None)
        while (pause := self._try_look()) is not None:
            if select.select([wake], [], [], pause)[0]:
                os.read(wake, 4096)

    def _try_look(self) -> float | None:
        """A host may be out of memory or processes for a while. The unit would take our exit 1 for a verdict."""
        try:
            pause, self._trouble = self.look(), ""
        except (OSError, MemoryError, RuntimeError) as error:  # the last is a thread that could not start
            if repr(error) != self._trouble:
                log.warning("watch_failed", error=str(error))
            pause, self._trouble = POLL_SECONDS, repr(error)
        return pause

    def look(self) -> float | None:
        """One round. Returns the pause before the next, or None when the watch is over."""
        self._runners = {phase: runner for phase, runner in self._runners.items() if runner.poll() is None}
        records = self._records()
        if LAUNCH not in records or not self._stays:
            return POLL_SECONDS if self._runners else None
        self._request = stored_request(self._stores[LAUNCH]) or self._request
        watch = self._request.watch
        notice = self._poll() if watch.needed else None
        move = life.next_move(records, watch, notice, self._boot)
        if move:
            self._make(move, records, notice or life.Notice())
        elif watch.health:
            self._mind_health(records, notice)
        if move or any(record.state == RUNNING and record.phase not in self._runners for record in records.values()):
            return 1 if move or watch.needed or self._runners else None
        return POLL_SECONDS * random.uniform(0.9, 1) if watch.needed or self._runners else None

    def _records(self) -> dict[str, Record]:
        """Read every record, and give a runner to each that needs one."""
        records = {}
        for phase, store in self._stores.items():
            try:
                record = store.load()
            except Unreadable:
                if phase == LAUNCH:
                    self._revive(phase, 0)
                continue
            if record:
                records[phase] = record
                superseded = phase == ON_BOOT and record.boot != self._boot  # this boot has its own
                if superseded and record.state == RUNNING:
                    del records[phase]
                elif record.owes and not Lock(store.lock_path).holder():
                    self._revive(phase, record.number)
        return records

    def _revive(self, phase: str, number: int) -> None:
        """Once a run: if that runner is lost too, its guard settles."""
        if phase in self._runners:
            return
        if guard := self._revived.get((phase, number)):
            guard.ensure()  # the runner may have died before it armed one, or together with it
        else:
            self._runners[phase] = background.start_runner(phase, share_output=True)
            self._revived[phase, number] = background.guard_of(self._layout, phase)

    def _poll(self) -> life.Notice | None:
        try:
            brief = Deadline(2)
            target = self._imds.text("autoscaling/target-lifecycle-state", brief, quiet=True) or ""
            spot = (
                self._imds.text("spot/instance-action", brief, quiet=True) if self._request.watch.on_terminate else None
            )
            notice = life.Notice(target.strip(), str(json.loads(spot)["time"]) if spot else "")
        except (AgentError, ValueError, KeyError, TypeError) as error:
            if self._notice:  # once an outage, not once a poll
                log.warning("imds_lost", error=str(error))
            self._notice = None
            return None
        if notice != self._notice:
            log.info("watching", target=notice.target or "none", **({"spot": notice.spot} if notice.spot else {}))
            systemd.show_status(f"watching; target state: {notice.target or 'none'}")
        self._notice = notice
        return notice

    def _make(self, move: life.Move, records: dict[str, Record], notice: life.Notice) -> None:
        fields: dict[str, Any] = {"target": notice.target} if move.phase != ON_BOOT else {}
        if move.phase == ON_BOOT and (cut_off := self._stores[ON_BOOT].peek()) and cut_off.state == RUNNING:
            fields["boots"] = cut_off.boots + 1  # or a step that reboots would do so for ever
        if move.phase == ON_TERMINATE:
            busy = [r for r in records.values() if r.state == RUNNING and r.phase in (LAUNCH, ON_BOOT, ON_SERVICE)]
            for record in busy:
                if not record.queued and record.boot == self._boot:
                    record.owner.signal(signal.SIGUSR1)
            if busy:  # the drain begins once they have stopped their steps
                return
            cause = "spot" if notice.spot and move.cause == "scale_in" else move.cause
            fields["termination"] = {"cause": cause, "notice": notice.spot, "until": parse_time(notice.spot)}
        self._queue(move.phase, self._request, records[LAUNCH], **fields)

    def _queue(self, phase: str, request: Request, launch: Record, **fields: Any) -> None:
        store = self._stores[phase]
        background.guard_of(self._layout, phase).stop()  # that of this phase's last run, if it still retries
        lock = Lock(store.lock_path)
        if lock.acquire(1):
            try:
                ledger = begin(store, request, handed_over=True, instance_id=launch.instance_id, **fields)
            finally:
                lock.release()
            log.info("phase_started", phase=phase)
            self._revive(phase, ledger.record.number)

    def _mind_health(self, records: dict[str, Record], notice: life.Notice | None) -> None:
        last = life.latest(records)
        if not life.is_serving(records, notice, self._boot):
            self._monitor, self._unhealthy = None, ""
        elif self._unhealthy:
            failures = (self._request.watch.health or {})["failures"]
            message = f"the health check failed {failures} times in a row: {self._unhealthy}"
            refusal = Reason.of(AgentError("unhealthy", message, "read the application's own logs"))
            self._queue(HEALTH, self._request._replace(refusal=refusal), records[LAUNCH])
        elif not self._monitor or self._monitor.service != last.number:
            has_passed = last.boot == self._boot and not self._request.listening.codedeploy
            self._monitor = HealthMonitor(self._layout, self._request.watch.health or {}, last.number, has_passed)
            threading.Thread(target=self._check_health, args=[self._monitor], daemon=True).start()

    def _check_health(self, monitor: HealthMonitor) -> None:
        """In a thread, so that a slow check cannot delay a Spot notice. The verdict waits for a fresh look at IMDS."""
        while self._monitor is monitor:
            if (answer := monitor.check()) and self._monitor is monitor:
                self._unhealthy = answer
                os.kill(os.getpid(), signal.SIGHUP)
                return
            time.sleep(monitor.pause())
