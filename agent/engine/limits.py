"""What can stop a run: its deadline, a signal, or the system going down."""

from __future__ import annotations

import signal

from agent.durations import show_duration
from agent.errors import Stopped
from agent.promise import bounds
from agent.promise.record import RUNNING
from agent.state.run import Run

TERMINATION = signal.SIGUSR1  # from the watcher


class Suspended(Exception):
    """The system is going down. Nobody settles: the next boot goes on with the run."""


class Limits:
    def __init__(self, run: Run) -> None:
        self._run, machine = run, run.machine
        self.deadline = machine.deadline()
        self.overtime = machine.deadline()  # for `always` steps
        self.patience = machine.deadline()  # with the listeners
        self.interrupted: Stopped | None = None
        self.interruptions = 0  # by signals that the running steps may have had too
        spent = run.elapsed() if run.record.boots > 1 else 0
        self.allow(run.request.deadline or spent + bounds.DEFAULT_DEADLINE)  # until the config is read
        for number in (signal.SIGTERM, signal.SIGINT, TERMINATION):
            machine.on_signal(number, self._stop)
        machine.on_signal(signal.SIGHUP, lambda _: None)  # not SIG_IGN, which every step would inherit

    def allow(self, seconds: float) -> None:
        """Set the deadline, in the run's own time."""
        left = seconds - self._run.elapsed()
        why = Stopped(
            "deadline_exceeded",
            f"the run passed its deadline of {show_duration(seconds)}",
            "find the slow step with `bootstrap-agent status --timings`, or raise the deadline",
        )
        self.deadline.reset(left, why)
        if not self.interrupted:
            self.overtime.reset(left + bounds.OVERTIME, why)

    def kill_at(self, *, overtime: bool) -> float:
        """When the guard should take the runner for frozen."""
        return self._run.clock.now() + (self.overtime if overtime else self.deadline).remaining() + bounds.GRACE

    def must_suspend(self) -> bool:
        """No next boot follows a power-off by the userdata, so that run must reach its verdict now."""
        return not self._run.record.powers_off and self._run.machine.is_stopping()

    def suspend_if_stopping(self) -> None:
        if self.must_suspend():
            raise Suspended

    def _stop(self, number: int) -> None:
        why = Stopped("terminated", f"the agent got {signal.Signals(number).name}", "find what stopped it")
        if number == TERMINATION:
            why = Stopped("terminated", "the instance is being terminated")
        if self._run.record.state != RUNNING:
            self.patience.cancel(why)  # the guard delivers the rest
            return
        if self.deadline.stopped() and number == signal.SIGINT:  # a second Ctrl-C
            self.overtime.cancel(why)
        self.interrupted = self.interrupted or why
        self.interruptions += number != TERMINATION
        self.deadline.cancel(why)
        self.overtime.reset(min(self.overtime.remaining(), bounds.OVERTIME), why)
