"""Loads the AWS clients that a signal needs before any command runs, as a command may delete their packages."""

from __future__ import annotations

from agent.promise import bounds
from agent.run.background import Background
from agent.signals.delivery import load_clients
from agent.signals.discovery import Discovery
from agent.state.run import Run
from agent.state.warning import warn

_REGION_WAIT_SECONDS = 0.2


class ClientLoader:
    def __init__(self, run: Run, discovery: Discovery, background: Background) -> None:
        self._run = run
        self._discovery = discovery
        self._background = background
        self._are_clients_loaded = False
        self._has_awaited_guard = False

    def load(self) -> None:
        """Call this in a thread. It loads them at once, and again for any services that the config adds."""
        run = self._run
        try:
            # The region comes with the instance's id. Clients for the right region need not be made again.
            run.clock.wait(lambda: run.record.instance_id, _REGION_WAIT_SECONDS)
            load_clients(self._discovery, run.record.phase, run.request)
            self._background.wait_for_config(self._background.lifetime.remaining())
            load_clients(self._discovery, run.record.phase, run.request)
        finally:
            self._are_clients_loaded = True

    def wait_until_guarded(self) -> None:
        """Wait for these clients, and for those of the guard: the process that sends a failure if this one dies."""
        if self._has_awaited_guard:
            return
        self._run.clock.wait(lambda: self._are_clients_loaded, bounds.LOAD)
        guard = self._run.machine.guard(self._run.record.phase)
        is_guarded = guard.wait_until_running(loaded=True)
        if not is_guarded:
            warning = "the guard did not start, so a kill of the runner would not be signalled"
            warn(self._run, "unguarded", warning)
        self._has_awaited_guard = True
