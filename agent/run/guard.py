"""The guard: waits for a run to lose its owner, then settles it. It never runs a step, and needs no thread."""

from __future__ import annotations

import contextlib

from agent.errors import AgentError
from agent.logs import log
from agent.promise import bounds
from agent.promise.record import RUNNING, Owner, Record
from agent.promise.standing import LEAVE, Role
from agent.run.entry import Entry, enter
from agent.run.follow_up import await_watcher, leave_watcher
from agent.run.parts import Parts
from agent.run.settle import settle
from agent.signals.delivery import load_clients
from agent.state.request import Request

LOOK_SECONDS = 2  # the owner's death ends the wait at once


class Guard:
    def __init__(self, parts: Parts, phase: str) -> None:
        self._parts, self._machine, self._store = parts, parts.machine, parts.store(phase)
        self._presence = parts.machine.guard(phase)
        self._discovery = parts.discovery(self._store)
        # Kept in memory, in case the disk is what fails.
        self._record: Record | None = None
        self._request = Request()
        self._is_loaded = False
        self._dead: Owner | None = None

    def keep_watch(self) -> None:
        entry = self._wait_for_turn()
        if not (run := entry.run):
            if entry.record and not entry.record.owes:
                self._see_runner_out(entry.record)
            return
        self._parts.set_up(run.request, phase=run.record.phase, process="guard")
        if entry.proof and entry.proof.stopped:
            log.error("runner_lost", why=entry.proof.stopped.message)
        delivery = settle(self._parts, run, self._discovery, entry.proof, self._machine.deadline())
        if run.phase.needs_imds and not run.record.instance_id:
            with contextlib.suppress(AgentError):
                run.identify(self._discovery.instance_id(self._machine.deadline(bounds.CALL)))
                self._parts.publish(run.record)
        leave_watcher(run, self._discovery, self._machine.deadline(0))
        if delivery.finish(self._machine.deadline()):  # the group may have been found only now
            leave_watcher(run, self._discovery, self._machine.deadline(bounds.DELIVERY))

    def _see_runner_out(self, record: Record) -> None:
        """It dismisses us if it ends well. But it may die in its very last moments."""
        with contextlib.suppress(OSError):
            self._machine.clock.wait(lambda: not self._machine.is_alive(record.owner), 2 * bounds.LOAD)
        self._parts.publish()
        request = self._store.request() or self._request
        await_watcher(self._machine, record, request, self._machine.deadline(bounds.DELIVERY))

    def _wait_for_turn(self) -> Entry:
        while True:
            with contextlib.suppress(OSError, MemoryError):  # that says nothing of the run
                if not self._presence.lock.keep():  # its file was deleted, and another guard has come
                    return Entry(LEAVE, None)
                entry = enter(self._parts, self._store, Role.GUARD, self._request, self._record)
                if entry.run or entry.action is LEAVE:
                    return entry
                self._record = entry.record or self._record
                self._load()
            self._wait_for_news()

    def _load(self) -> None:
        """No command starts before this is done for the config as it was read: one may delete our site-packages."""
        self._store.hold()
        self._request = self._store.request() or self._request
        if not self._is_loaded:
            self._parts.set_up(self._request, phase=self._store.phase, process="guard")
            self._is_loaded = bool(self._record and (self._record.planned or self._record.state != RUNNING))
        load_clients(self._discovery, self._store.phase, self._request)  # each time, as a config may come late
        if self._is_loaded:
            self._presence.mark_loaded()

    def _wait_for_news(self) -> None:
        record = self._record
        if record and self._is_loaded and not record.queued and record.owner != self._dead:
            with contextlib.suppress(OSError):  # only a death can be news now, and that needs no polling
                if self._machine.wait_for_exit(record.owner, LOOK_SECONDS):
                    self._dead = record.owner
                return
        self._machine.clock.wait(self._has_news, LOOK_SECONDS)

    def _has_news(self) -> bool:
        record = self._record
        with contextlib.suppress(OSError):
            if record and record.owner != self._dead and not self._machine.is_alive(record.owner):
                self._dead = record.owner  # news only once, as another process may hold the lock for a while
                return True
            return bool(record and (record.queued or not self._is_loaded) and self._store.peek() not in (record, None))
        return False
