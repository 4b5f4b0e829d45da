"""The guard: waits for a run's lock or its deadline, then settles. It never runs a step."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
from typing import Callable

from agent.deadline import Deadline
from agent.errors import AgentError
from agent.host import process, systemd
from agent.host.identity import ProcessId, boot_id
from agent.host.layout import Layout
from agent.host.locks import Lock
from agent.run.background import guard_of
from agent.run.beginning import begin_after_damage, take_over
from agent.state.ledger import Ledger, stored_request
from agent.state.record import HEALTH, LIFE, RUNNING, Reason, Record
from agent.state.request import Request, restore_environment
from agent.state.store import Store, Unreadable
from agent.state.view import RUNNER_DIED

FROZEN = Reason(
    "deadline_exceeded",
    "the agent's runner was frozen past the run's deadline, and was killed",
    "look for a stopped process, a full memory or a hung disk",
)


def guard(layout: Layout, phase: str) -> None:
    presence = guard_of(layout, phase)
    systemd.notify("READY=1")
    # A unit that was slow to start may find a plain process in its place. That one can die with the runner's cgroup.
    if presence.lock.acquire(None if "NOTIFY_SOCKET" in os.environ else 1):
        process.protect_from_oom()
        Guard(Store(layout, phase)).keep_watch(presence.mark_loaded)


class Guard:
    def __init__(self, store: Store) -> None:
        self._store, self._lock = store, Lock(store.lock_path)
        # Kept in memory, in case the disk is what fails.
        self._record, self._request = store.peek(), stored_request(store) or Request()
        self._reason = RUNNER_DIED

    def keep_watch(self, loaded: Callable[[], None]) -> None:
        from agent.aws.connection import Aws
        from agent.logs import log, start_logging
        from agent.run.aftercare import Aftercare
        from agent.run.settle import reason_for_orphan, settle
        from agent.signals.discovery import Discovery

        layout = self._store.layout
        aws = Aws(layout.runtime)

        def load() -> None:
            self._request = stored_request(self._store) or self._request
            restore_environment(self._request)
            if self._store.phase in (*LIFE, HEALTH):
                with contextlib.suppress(AgentError):
                    aws.load_signal_clients(s3=bool(self._request.listening.evidence))

        load()
        load()  # the config has probably been read by now
        loaded()
        systemd.show_status("waiting for the runner")
        ledger = self._wait_for_turn(load)
        if not ledger:
            return
        discovery = Discovery(aws, self._store.runtime / "found.json")
        aftercare = Aftercare(ledger, discovery)
        if not ledger.record.owes:  # the usual end; but the runner may have died in its very last moments
            ledger.publish()
            aftercare.keep_watcher()
            return
        start_logging(layout.agent_log, phase=self._store.phase, process="guard")
        restore_environment(ledger.request)
        reason = None
        if ledger.record.state == RUNNING:
            log.error("runner_lost", why=self._reason.message)
            reason = reason_for_orphan(ledger, self._reason)
            if not ledger.record.instance_id:
                with contextlib.suppress(AgentError):
                    ledger.update(instance_id=aws.instance.identity(Deadline(3)).id)
        ledger.update(owner=ProcessId.of(os.getpid()))
        delivery = settle(ledger, aws, discovery, reason, Deadline(60))
        aftercare.leave_watcher()
        while ledger.record.owes and self._store.lock_path.exists():  # else its state was deleted on purpose
            delivery.finish(Deadline(1))
        if self._store.lock_path.exists():
            ledger.publish()
            aftercare.leave_watcher()  # the group may have been found only now

    def _wait_for_turn(self, load: Callable[[], None]) -> Ledger | None:
        """The run's ledger once its lock is ours, unless the run is not ours to settle."""
        while True:
            self._wait_for_lock(load)
            try:
                record = self._store.load()
                if not record and self._record and self._record.state == RUNNING and self._store.lock_path.exists():
                    raise Unreadable(self._store.record_path)
            except Unreadable as damage:
                known = self._record.not_a_launch if self._record else "its earlier state could not be read"
                kept = {key: getattr(self._record, key) for key in ("started_at", "uptime", "target") if self._record}
                process.kill_registered(self._store.runtime / "commands")
                ledger = begin_after_damage(self._store, damage, self._request, known)
                ledger.update(**kept)
                return ledger
            if not record:
                return None
            if record.state != RUNNING:
                return take_over(self._store, record)
            if systemd.is_stopping() and not self._store.layout.rehearsal:
                return None  # the next boot goes on with it
            if record.boot != boot_id(self._store.layout):  # its runner died while taking it up again
                return take_over(self._store, record._replace(origin=time.monotonic() - record.seconds))
            if not (record.queued and record.handed_over) or time.monotonic() > record.kill_at:
                return take_over(self._store, record)
            self._lock.release()  # it is on its way to its runner
            time.sleep(0.3)

    def _wait_for_lock(self, load: Callable[[], None]) -> None:
        waiter = threading.Thread(target=self._lock.acquire, args=[None], daemon=True)
        waiter.start()
        was_planned = False
        while True:
            waiter.join(1)
            if not waiter.is_alive():
                return
            self._record = record = self._store.peek() or self._record
            if not (record and record.planned and was_planned):
                load()
            was_planned = bool(record and record.planned)
            if record and time.monotonic() > record.kill_at:
                self._end_frozen_runner(record)

    def _end_frozen_runner(self, record: Record) -> None:
        if self._lock.holder() == record.owner:
            self._reason = FROZEN
            record.owner.signal(signal.SIGKILL)
