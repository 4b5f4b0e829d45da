"""What IMDS cannot show: a trip to a warm pool and back between two looks leaves its target as it was."""

from __future__ import annotations

import signal
from typing import TYPE_CHECKING

from agent.host.machine import Machine
from agent.promise import bounds
from agent.promise.group import Target, target_of
from agent.promise.life import Records, hook_in_doubt, latest, may_have_been_returned
from agent.promise.phases import LAUNCH
from agent.promise.record import RUNNING

if TYPE_CHECKING:
    import subprocess

CLOSED, OPEN = 10, 11  # the exit codes of `_hooks`, which no crash gives


class Doubt:
    """After any gap in the watch, the group is asked once whether a hook of ours is open."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._looked_at: float | None = None
        self._target = Target.UNKNOWN
        self._is_raised = False
        self._returned = 0  # the number of the last run that gave cause for doubt
        self._asking: subprocess.Popen[bytes] | None = None
        self._question = ("", 0)

    def raise_(self) -> None:
        self._is_raised = True

    def open_hook(self, records: Records, target: Target) -> str:
        """Called at each look that IMDS answers. Returns the kind of hook, once one is found open."""
        last = latest(records)
        self._notice_gaps(records, target)
        question = (hook_in_doubt(records, target), last.number)
        if self._asking and question != self._question:  # its answer would be out of date
            self.settle()
            self._is_raised = True
        if self._asking and (code := self._asking.poll()) is not None:
            self._asking = None
            if code != CLOSED:  # still in doubt, until a run has begun
                self._is_raised = True
                return question[0] if code == OPEN else ""
        if self._is_raised and question[0] and not self._asking:
            self._asking, self._question = self._machine.start("_hooks", question[0]), question
            self._is_raised = False
        return ""

    def settle(self) -> None:
        """A run has begun that answers whatever is open."""
        if self._asking:
            self._asking.send_signal(signal.SIGKILL)
            self._asking.wait()
        self._asking, self._is_raised = None, False

    def _notice_gaps(self, records: Records, target: Target) -> None:
        last, now = latest(records), self._machine.uptime()
        is_launching = last.phase == LAUNCH and last.state == RUNNING  # it asks for itself, as it ends
        if self._looked_at is None:  # a new watcher has seen only what the last run saw
            is_recent = last.boot == self._machine.boot_id() and (last.boots == 1 or is_launching)
            self._looked_at = last.uptime + last.seconds if is_recent else -bounds.BLIND
            self._target = target_of(last.target)
        if not is_launching and (now - self._looked_at > bounds.BLIND or target is not self._target):
            self._is_raised = True
        if may_have_been_returned(last) and last.number != self._returned:
            self._is_raised, self._returned = True, last.number
        self._looked_at, self._target = now, target
