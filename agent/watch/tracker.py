"""Follows the latest run of each phase for the watcher, and starts a runner for any run that needs one."""

from __future__ import annotations

import subprocess

from agent.promise.phases import CFN_INIT, LAUNCH, PHASES
from agent.promise.record import RUNNING, Record
from agent.promise.standing import DELIVER, FAIL, TAKE_UP, Role, Standing, action
from agent.run.parts import Parts
from agent.state.standing import read_standing

_RESTART_SECONDS = 1  # A phase's runner is started at most this often.


class RunTracker:
    """It remembers the records that it has read, as a step may delete or damage their files."""

    def __init__(self, parts: Parts) -> None:
        self.stores = {phase: parts.store(phase) for phase in PHASES if phase not in CFN_INIT}
        self.records: dict[str, Record] = {}
        self.is_record_missing = False  # A step has deleted a record, so `records` may not show all that goes on.
        self.is_owner_missing = False  # Some run is between two owners.
        self._machine = parts.machine
        self._runners: dict[str, subprocess.Popen[bytes]] = {}
        self._runner_started_at: dict[str, float] = {}

    @property
    def has_runners(self) -> bool:
        return bool(self._runners)

    def refresh(self) -> None:
        """Read every phase's record, and see to it that each unfinished run has an owner."""
        self._forget_ended_runners()
        self.is_record_missing = False
        self.is_owner_missing = False
        for phase in self.stores:
            self._refresh_phase(phase)

    def start_runner(self, phase: str) -> None:
        """A runner that exits is started again and again, as the package may be away for a while, as under pip."""
        if phase in self._runners:
            return

        now = self._machine.clock.now()
        started_at = self._runner_started_at.get(phase)
        if started_at is not None and now < started_at + _RESTART_SECONDS:
            return

        self._runner_started_at[phase] = now
        self._runners[phase] = self._machine.start("_run", phase, share_output=True)

    def _forget_ended_runners(self) -> None:
        for phase, runner in list(self._runners.items()):
            exit_code = runner.poll()
            if exit_code is not None:
                del self._runners[phase]

    def _refresh_phase(self, phase: str) -> None:
        standing, record = read_standing(self._machine, self.stores[phase])

        # In these two cases the files have fallen behind a live owner, which will write them again.
        if not record and self._has_live_owner(phase):
            self.is_record_missing = True
            return
        if record and self._has_lost_its_verdict(record):
            return

        if standing is Standing.ABSENT and phase not in self.records:
            return

        # Another instance's run does not count. Nor does an interrupted one of a phase that each boot starts afresh.
        is_abandoned = standing is Standing.SUSPENDED and not PHASES[phase].resumes
        if standing is Standing.FOREIGN or is_abandoned:
            self.records.pop(phase, None)
            return

        self._remember(phase, record)
        self._ensure_owner(phase, standing, record)

    def _has_live_owner(self, phase: str) -> bool:
        if phase in self._runners:
            return True

        remembered = self.records.get(phase)
        if not remembered or remembered.state != RUNNING or remembered.queued:
            return False
        return self._machine.is_alive(remembered.owner)

    def _has_lost_its_verdict(self, stored: Record) -> bool:
        """Tell whether a run that was seen with a verdict is stored without one, while its owner still lives.

        That happens if the disk refused the verdict, and a step then deleted the copy under /run.
        """
        remembered = self.records.get(stored.phase)
        if not remembered or remembered.started_at != stored.started_at:
            return False
        if remembered.state == RUNNING or stored.state != RUNNING:
            return False
        return self._machine.is_alive(remembered.owner)

    def _remember(self, phase: str, record: Record | None) -> None:
        if record:
            self.records[phase] = record
            return

        # A verdict that was seen is still true, whatever became of its file. Only an unfinished run is forgotten.
        remembered = self.records.get(phase)
        if remembered and remembered.state == RUNNING:
            del self.records[phase]

    def _ensure_owner(self, phase: str, standing: Standing, record: Record | None) -> None:
        if standing is Standing.FROZEN:
            self._machine.guard(phase).ensure()
            return

        would_runner_act = action(Role.RUNNER, standing, record) in (TAKE_UP, FAIL, DELIVER)
        if not would_runner_act:
            return
        # Only the launch is failed for a record that cannot be read. A later phase's next run just replaces it.
        if not record and phase != LAUNCH:
            return

        self.is_owner_missing = True
        # A guard settles its own run, but it never runs a step, so a queued run needs a runner in any case.
        if standing is Standing.QUEUED or not self._machine.guard(phase).lock.holder():
            self.start_runner(phase)
