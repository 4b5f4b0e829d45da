"""Runs threads beside a run's steps, and tells them when the config has been read and when the run is over.

An error in a thread is only logged. The code that sends the verdict repeats what failed here, and reports that.
"""

from __future__ import annotations

from typing import Callable

from agent.errors import Stopped
from agent.logs import log
from agent.state.run import Run


class Background:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.lifetime = run.machine.deadline()  # This has no time limit. `stop` ends it, and so every wait on it.
        self.is_configured = False

    def start(self, work: Callable[[], None]) -> None:
        def work_and_log_errors() -> None:
            try:
                work()
            except Exception:
                log.debug("background_error", exc_info=True)

        self._run.machine.in_background(work_and_log_errors)

    def stop(self) -> None:
        self.lifetime.cancel(Stopped("stopped", "the run is over"))

    def note_configured(self) -> None:
        """Tell the threads that the config has named the hooks and the stack, or could not be read."""
        self.is_configured = True

    def wait_for_config(self, seconds: float) -> None:
        self._run.clock.wait(lambda: self.is_configured, seconds)
