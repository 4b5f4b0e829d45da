"""Holds a drain back until its termination hook opens, as a load balancer sends requests to the instance until then.

The timer runs out by itself. A `_drain_wait` process puts it off for as long as the group says that the hook is yet
to open. So the drain still begins if AWS cannot be asked, or if that process hangs or cannot start.
"""

from __future__ import annotations

import signal
import subprocess

from agent.host.machine import Machine
from agent.logs import log
from agent.promise import bounds, drain
from agent.promise.life import Records, latest
from agent.state.drain_wait import DrainWait, read_drain_wait, write_drain_wait
from agent.state.store import Store

NO_ANSWER = (
    "the drain began without word that its termination hook is open, as Auto Scaling could not be asked; "
    "a load balancer may still have been sending requests"
)


class DrainTimer:
    def __init__(self, machine: Machine, launch: Store) -> None:
        self._machine = machine
        self._launch = launch
        self._process: subprocess.Popen[bytes] | None = None
        self._next_start_at = 0.0
        self.wait: DrainWait | None = None  # This is kept in memory too, in case /run refuses the note.

    def has_run_out(self, records: Records, target: str) -> bool:
        """Start the timer unless it is running, and tell whether the drain may begin."""
        now = self._machine.clock.now()
        run_number = latest(records).number

        wait = read_drain_wait(self._launch, records) or self.wait
        if not wait or wait.run_number != run_number or wait.target != target:
            self.stop(records)
            wait = DrainWait(run_number, target, since=now, until=now + drain.FIRST_ANSWER, warning=NO_ANSWER)
            write_drain_wait(self._launch, wait)
            log.info("drain_waiting", why="its termination hook has to open first")
        self.wait = wait

        if now >= wait.until:
            return True
        self._keep_asking(now)
        return False

    def warning(self) -> str:
        """Return what is odd about a drain that begins now, or ""."""
        if not self.wait or self._machine.clock.now() < self.wait.until:
            return ""
        return self.wait.warning

    def stop(self, records: Records) -> None:
        """Call this when no drain is due: it has begun, or the group has changed its mind."""
        if self._process:
            self._process.send_signal(signal.SIGKILL)
            self._process.wait()
        self._process = None
        self._next_start_at = 0.0
        self.wait = None
        if read_drain_wait(self._launch, records):
            write_drain_wait(self._launch, None)

    def _keep_asking(self, now: float) -> None:
        is_asking = self._process is not None and self._process.poll() is None
        if is_asking or now < self._next_start_at:
            return
        self._next_start_at = now + bounds.POLL / 2
        self._process = self._machine.start("_drain_wait")
