"""The guard: it waits for a run to lose its owner, and then settles it. It never runs a step, and needs no thread.

Its states, in order:

    loading      `_load`            It loads all that a signal needs. No command starts before that is done.
    watching     `_wait_for_turn`   It waits while the run has an owner, and kills an owner that is frozen.
                                    In a phase that restarts, it replaces a runner that has died.

and then one of:

    settling     `_settle`          The run is its own: it stores a failure if there is no verdict, and delivers.
    seeing out   `_see_runner_out`  The runner has sent everything: it covers the runner's last moments.
    leaving                         The run is gone, is for the next boot, or has another guard.
"""

from __future__ import annotations

import contextlib

from agent.errors import AgentError
from agent.logs import log
from agent.promise import bounds
from agent.promise.phases import PHASES
from agent.promise.record import RUNNING, Owner, Record
from agent.promise.standing import LEAVE, Role
from agent.promise.verdict import Proof
from agent.run.entry import Entry, enter
from agent.run.parts import Parts
from agent.run.settle import settle
from agent.run.watcher_start import ensure_watcher_with_retries, leave_watcher
from agent.signals.delivery import load_clients
from agent.state.request import Request
from agent.state.run import Run

ROUND_SECONDS = 2  # Between two readings of the record. The owner's death ends that wait at once.
LAST_MOMENTS_SECONDS = 2 * bounds.LOAD  # For a runner that has sent everything to start the watcher and exit.


class Guard:
    def __init__(self, parts: Parts, phase: str) -> None:
        self._parts = parts
        self._machine = parts.machine
        self._store = parts.store(phase)
        self._sidecar = parts.machine.guard(phase)  # This process, as the runner sees it.
        self._discovery = parts.discovery(self._store)
        self._is_loaded = False
        self._known_dead: Owner | None = None

        # These are kept in memory, in case the disk is what fails.
        self._record: Record | None = None
        self._request = Request()

    def keep_watch(self) -> None:
        entry = self._wait_for_turn()
        if entry.run:
            self._settle(entry.run, entry.proof)
        elif entry.record and not entry.record.owes:
            self._see_runner_out(entry.record)

    def _wait_for_turn(self) -> Entry:
        """Return when the run has become the guard's, or needs no guard."""
        while True:
            with contextlib.suppress(OSError, MemoryError):  # The guard's own trouble says nothing of the run.
                is_only_guard = self._sidecar.lock.keep()
                if not is_only_guard:  # The lock's file was deleted, and another guard has come.
                    return Entry(LEAVE, None)

                entry = enter(self._parts, self._store, Role.GUARD, self._request, last_seen=self._record)
                if entry.run or entry.action is LEAVE:
                    return entry

                if entry.record:
                    self._record = entry.record
                    self._keep_runner(entry.record)
                self._load()
            self._wait_for_change()

    def _keep_runner(self, record: Record) -> None:
        if PHASES[record.phase].restarts and record.state == RUNNING:
            self._machine.runner(record.phase).ensure()

    def _load(self) -> None:
        """No command starts before this is done for the config as it was read: one may delete the site-packages."""
        self._store.hold()
        self._request = self._store.request() or self._request
        if not self._is_loaded:
            self._parts.set_up(self._request, phase=self._store.phase, process="guard")
            self._is_loaded = self._has_runner_read_config()

        load_clients(self._discovery, self._store.phase, self._request)  # In each round, as a config may come late.
        if self._is_loaded:
            self._sidecar.mark_loaded()

    def _settle(self, run: Run, proof: Proof | None) -> None:
        machine = self._machine
        self._parts.set_up(run.request, phase=run.record.phase, process="guard")
        if proof and proof.stopped:
            log.error("runner_lost", why=proof.stopped.message)
        delivery = settle(self._parts, run, self._discovery, proof, machine.deadline())

        if run.phase.needs_imds and not run.record.instance_id:  # The runner died before IMDS had answered it.
            with contextlib.suppress(AgentError):
                instance_id = self._discovery.instance_id(machine.deadline(bounds.CALL))
                run.identify(instance_id)
                self._parts.publish(run.record)

        leave_watcher(run, self._discovery, machine.deadline(0))
        has_finished = delivery.finish(machine.deadline())
        if has_finished:  # The group may have been found only now.
            leave_watcher(run, self._discovery, machine.deadline(bounds.DELIVERY))

    def _see_runner_out(self, record: Record) -> None:
        """A runner that ends well dismisses its guard. If it dies first, its last two tasks are done here."""
        machine = self._machine
        with contextlib.suppress(OSError):
            machine.clock.wait(lambda: not machine.is_alive(record.owner), LAST_MOMENTS_SECONDS)

        self._parts.publish()
        request = self._store.request() or self._request
        ensure_watcher_with_retries(machine, record, request, machine.deadline(bounds.DELIVERY))

    def _has_runner_read_config(self) -> bool:
        """After that, the request names every listener."""
        if self._record is None:
            return False
        return self._record.planned or self._record.state != RUNNING

    def _is_starting(self, record: Record) -> bool:
        """Whether the run is yet to be taken up or planned. The guard must see either at once."""
        return record.queued or not self._is_loaded

    def _awaits_only_death(self, record: Record) -> bool:
        """Whether the run is under way, with an owner that has not yet been seen to die."""
        if self._is_starting(record):
            return False
        return record.owner != self._known_dead

    def _wait_for_change(self) -> None:
        """Sleep for one round, or until the owner dies, or the record of a starting run changes."""
        record = self._record
        if record and self._awaits_only_death(record):
            # Only the owner's death matters now, and the kernel can tell of that with no polling.
            with contextlib.suppress(OSError):
                has_died = self._machine.wait_for_exit(record.owner, ROUND_SECONDS)
                if has_died:
                    self._known_dead = record.owner
                return
        self._machine.clock.wait(self._poll_for_change, ROUND_SECONDS)

    def _poll_for_change(self) -> bool:
        record = self._record
        if record is None:
            return False
        try:
            # A death counts only once, as another process may hold the run's lock for a while.
            if record.owner != self._known_dead and not self._machine.is_alive(record.owner):
                self._known_dead = record.owner
                return True
            if not self._is_starting(record):
                return False
            stored = self._store.peek()
        except OSError:
            return False
        return stored is not None and stored != record
