"""Finds a lifecycle hook that opened without the watcher seeing it.

A trip to a warm pool and back between two polls leaves IMDS's target state as it was. So after any gap in the watch,
a `_hooks` process is started, which asks the group whether a hook of ours is open.
"""

from __future__ import annotations

import signal
import subprocess
from typing import NamedTuple

from agent.host.machine import Machine
from agent.promise import bounds
from agent.promise.group import Target, target_of
from agent.promise.life import Records, latest, may_have_been_returned, possibly_missed_hook
from agent.promise.phases import LAUNCH
from agent.promise.record import RUNNING, Record

# `_hooks` answers with one of these exit codes, which no crash gives.
EXIT_CLOSED = 10
EXIT_OPEN = 11


class _Query(NamedTuple):
    """A `_hooks` process, and what it was started to ask."""

    process: subprocess.Popen[bytes]
    hook_kind: str
    run_number: int  # This was the latest run when the process was started.


class MissedHookFinder:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._polled_at: float | None = None
        self._last_target = Target.UNKNOWN
        self._last_returned_run = 0  # This is the number of the last run that may have been returned to the pool.
        self._must_ask = False
        self._query: _Query | None = None

    def note_gap(self) -> None:
        """Have the group asked at the next poll."""
        self._must_ask = True

    def poll(self, records: Records, target: Target) -> str:
        """Return the kind of a hook that was found open, or "". Call this at each poll that IMDS answers."""
        last_run = latest(records)
        self._detect_gap(last_run, target)
        hook_kind = possibly_missed_hook(records, target)

        self._drop_outdated_query(hook_kind, last_run)

        exit_code = self._collect_exit_code()
        if exit_code is not None and exit_code != EXIT_CLOSED:
            # The group is asked again and again, until it says that the hook is closed or a run has begun.
            self._must_ask = True
            return hook_kind if exit_code == EXIT_OPEN else ""

        if self._must_ask and hook_kind and not self._query:
            process = self._machine.start("_hooks", hook_kind)
            self._query = _Query(process, hook_kind, last_run.number)
            self._must_ask = False
        return ""

    def stop_asking(self) -> None:
        """Call this once a run has begun that answers whatever hook is open."""
        if self._query:
            self._query.process.send_signal(signal.SIGKILL)
            self._query.process.wait()
        self._query = None
        self._must_ask = False

    def _drop_outdated_query(self, hook_kind: str, last_run: Record) -> None:
        if not self._query:
            return
        if self._query.hook_kind != hook_kind or self._query.run_number != last_run.number:
            self.stop_asking()
            self._must_ask = True

    def _collect_exit_code(self) -> int | None:
        """Return None unless a query has just ended."""
        if not self._query:
            return None
        exit_code = self._query.process.poll()
        if exit_code is not None:
            self._query = None
        return exit_code

    def _detect_gap(self, last_run: Record, target: Target) -> None:
        now = self._machine.uptime()
        if self._polled_at is None:
            # A new watcher has seen only what the last run saw.
            self._polled_at = self._last_watched_by(last_run)
            self._last_target = target_of(last_run.target)

        was_blind = now - self._polled_at > bounds.BLIND
        has_new_target = target is not self._last_target
        # A launch asks the group for itself, as it ends.
        if (was_blind or has_new_target) and not _is_launching(last_run):
            self._must_ask = True

        if may_have_been_returned(last_run) and last_run.number != self._last_returned_run:
            self._must_ask = True
            self._last_returned_run = last_run.number

        self._polled_at = now
        self._last_target = target

    def _last_watched_by(self, run: Record) -> float:
        """Return the uptime at which the run ended. If a reboot lies in between, return one that counts as a gap."""
        is_this_boot = run.boot == self._machine.boot_id()
        if is_this_boot and (run.boots == 1 or _is_launching(run)):
            return run.uptime + run.seconds
        return -bounds.BLIND


def _is_launching(run: Record) -> bool:
    return run.phase == LAUNCH and run.state == RUNNING
