"""What can stop a run: its deadline, a signal, or the system going down."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Iterator

from agent.deadline import Deadline
from agent.durations import show_duration
from agent.errors import Stopped
from agent.promise import bounds
from agent.promise.record import RUNNING
from agent.state.run import Run

TERMINATION = signal.SIGUSR1  # The watcher sends this when the instance is being terminated.


class Suspended(Exception):
    """The system is going down. No verdict is stored: the next boot goes on with the run."""


class Limits:
    """The run's deadlines, and the signal handlers that cut them short."""

    def __init__(self, run: Run) -> None:
        machine = run.machine
        self._run = run
        self.deadline = machine.deadline()  # For the steps.
        self.before_always = Deadline(parent=self.deadline)  # For the steps that an `always` step is to follow.
        self.overtime = machine.deadline()  # For `always` steps.
        self.patience = machine.deadline()  # For the listeners.
        self.interrupted: Stopped | None = None
        self.interruptions = 0  # Counts the signals that the running steps may have had too.
        self._allowed = 0.0
        self._seconds_paused = 0.0

        # This deadline holds until the config is read.
        spent_in_earlier_boots = run.elapsed() if run.record.boots > 1 else 0
        self.allow(run.request.deadline or spent_in_earlier_boots + bounds.DEFAULT_DEADLINE)

        for number in (signal.SIGTERM, signal.SIGINT, TERMINATION):
            machine.on_signal(number, self._stop)
        machine.on_signal(signal.SIGHUP, lambda _: None)  # Every step would inherit SIG_IGN.

    def allow(self, seconds: float) -> None:
        """Set the deadline, in the run's own time."""
        self._run.note_deadline(seconds)
        self._allowed = seconds
        seconds_left = seconds + self._seconds_paused - self._run.elapsed()
        why = Stopped(
            "deadline_exceeded",
            f"the run passed its deadline of {show_duration(seconds)}",
            "find the slow step with `bootstrap-agent status --timings`, or raise the deadline",
        )
        self.deadline.reset(seconds_left, why)
        if not self.interrupted:
            self.overtime.reset(seconds_left + bounds.OVERTIME, why)

    @contextlib.contextmanager
    def paused(self, longest: float) -> Iterator[None]:
        """The deadline does not count the time spent in this block, which takes no longer than that."""
        began = self._run.elapsed()
        self._seconds_paused = longest
        self.allow(self._allowed)
        self._run.allow_until(self.kill_at(overtime=False))
        try:
            yield
        finally:
            self._seconds_paused = self._run.elapsed() - began
            self.allow(self._allowed)

    def keep_time_for_always(self, seconds: float) -> None:
        """Stop the other steps after that long, as a Spot interruption will not wait for the `always` steps."""
        why = Stopped(
            "deadline_exceeded",
            "the rest of the Spot notice was kept for the always steps",
            "have the step keep to termination.seconds_left",
        )
        self.before_always.reset(seconds, why)

    def kill_at(self, *, overtime: bool) -> float:
        """When the guard should take the runner for frozen."""
        last_deadline = self.overtime if overtime else self.deadline
        return self._run.clock.now() + last_deadline.remaining() + bounds.GRACE

    def must_suspend(self) -> bool:
        """Whether the system is going down, and a next boot will go on with the run."""
        if self._run.record.powers_off:  # No boot follows a power-off by the userdata, so the verdict is due now.
            return False
        if self._run.request.refusal:  # The run has no steps to go on with, and there may be no next boot.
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
