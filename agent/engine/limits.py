"""What can stop a run: its deadline, a signal, or the system going down."""

from __future__ import annotations

import signal

from agent.durations import show_duration
from agent.errors import Stopped
from agent.promise import bounds
from agent.promise.record import RUNNING
from agent.state.run import Run

TERMINATION = signal.SIGUSR1  # The watcher sends this when the instance is being terminated.


class Suspended(Exception):
    """The system is going down. No verdict is stored: the next boot goes on with the run."""


class Limits:
    """The run's three deadlines, and the signal handlers that cut them short."""

    def __init__(self, run: Run) -> None:
        machine = run.machine
        self._run = run
        self.deadline = machine.deadline()  # For the steps.
        self.overtime = machine.deadline()  # For `always` steps.
        self.patience = machine.deadline()  # For the listeners.
        self.interrupted: Stopped | None = None
        self.interruptions = 0  # Counts the signals that the running steps may have had too.

        # This deadline holds until the config is read.
        spent_in_earlier_boots = run.elapsed() if run.record.boots > 1 else 0
        self.allow(run.request.deadline or spent_in_earlier_boots + bounds.DEFAULT_DEADLINE)

        for number in (signal.SIGTERM, signal.SIGINT, TERMINATION):
            machine.on_signal(number, self._stop)
        machine.on_signal(signal.SIGHUP, lambda _: None)  # Every step would inherit SIG_IGN.

    def allow(self, seconds: float) -> None:
        """Set the deadline, in the run's own time."""
        self._run.note_deadline(seconds)
        seconds_left = seconds - self._run.elapsed()
        why = Stopped(
            "deadline_exceeded",
            f"the run passed its deadline of {show_duration(seconds)}",
            "find the slow step with `bootstrap-agent status --timings`, or raise the deadline",
        )
        self.deadline.reset(seconds_left, why)
        if not self.interrupted:
            self.overtime.reset(seconds_left + bounds.OVERTIME, why)

    def kill_at(self, *, overtime: bool) -> float:
        """When the guard should take the runner for frozen."""
        last_deadline = self.overtime if overtime else self.deadline
        return self._run.clock.now() + last_deadline.remaining() + bounds.GRACE

    def must_suspend(self) -> bool:
        """Whether the system is going down, and a next boot will go on with the run."""
        if self._run.record.powers_off:  # No boot follows a power-off by the userdata, so the verdict is due now.
            return False
        return self._run.machine.is_stopping()

    def suspend_if_stopping(self) -> None:
        if self.must_suspend():
            raise Suspended

    def _stop(self, number: int) -> None:
        why = _stopped_by(number)
        has_verdict = self._run.record.state != RUNNING
        if has_verdict:
            self.patience.cancel(why)  # The guard delivers the rest.
            return

        is_second_ctrl_c = self.deadline.stopped() and number == signal.SIGINT
        if is_second_ctrl_c:
            self.overtime.cancel(why)

        if self.interrupted is None:
            self.interrupted = why
        if number != TERMINATION:
            self.interruptions += 1
        self.deadline.cancel(why)
        self.overtime.reset(min(self.overtime.remaining(), bounds.OVERTIME), why)


def _stopped_by(signal_number: int) -> Stopped:
    if signal_number == TERMINATION:
        return Stopped("terminated", "the instance is being terminated")
    return Stopped("terminated", f"the agent got {signal.Signals(signal_number).name}", "find what stopped it")
