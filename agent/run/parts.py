"""What the core works with, beside its machine. `rehearse` and the simulation bring their own.

Each part is imported when it is first asked for: a run is stored, and its guard started, before any slow import.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any, Callable

from agent.host.machine import Machine
from agent.promise.phases import PHASES
from agent.promise.record import Record
from agent.promise.standing import is_foreign
from agent.state.request import Request, restore_environment
from agent.state.store import Store

if TYPE_CHECKING:
    from agent.aws.connection import Aws
    from agent.aws.imds import Imds
    from agent.engine.engine import Engine
    from agent.engine.limits import Limits
    from agent.signals.discovery import Discovery
    from agent.signals.listener import Listener
    from agent.state.run import Run

# Imported on use, here or by the machine. But by then a step may have deleted our site-packages.
_FAILURE_PATH = ("host.sidecar", "host.facts", "host.files", "run.announcement", "signals.listeners", "state.view")


class Parts:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine

    def store(self, phase: str) -> Store:
        return Store(self.machine.layout, phase)

    def records(self) -> dict[str, Record]:
        """The latest run of each phase on this instance."""
        stored = filter(None, (self.store(phase).peek() for phase in PHASES))
        return {record.phase: record for record in stored if not is_foreign(record, self.machine.firmware_id)}

    def set_up(self, request: Request, **context: str) -> None:
        """Give this process its log, the environment that the run was started with, and all that a failure needs."""
        for name in _FAILURE_PATH:
            importlib.import_module(f"agent.{name}")
        from agent.host import process
        from agent.logs import start_logging
        from agent.redaction import SECRETS

        start_logging(self.machine.layout.agent_log, **context)
        restore_environment(request)
        for url in (request.source, request.listening.wait_handle, *request.environment.values()):
            SECRETS.add_url(url)
        process.protect_from_oom()

    def drop_foreign_state(self) -> None:
        from agent.run.ownership import drop_foreign_state

        drop_foreign_state(self.machine)

    def save_local_config(self, run: Run) -> None:
        from agent.engine.preparation import save_local_config

        save_local_config(run)

    def imds(self) -> Imds:
        from agent.aws.imds import Imds

        return Imds()

    def discovery(self, store: Store | None) -> Discovery:
        from agent.aws.connection import Aws
        from agent.signals.discovery import Discovery

        return Discovery(Aws(self.machine.layout.runtime), store, self.machine.jitter)

    def engine(self, run: Run, aws: Aws, limits: Limits, before_command: Callable[[], None]) -> Engine:
        from agent.engine.engine import Engine

        return Engine(run, aws, limits, before_command)

    def listener(self, target: str) -> type[Listener] | None:
        from agent.signals.listeners import LISTENERS

        return LISTENERS.get(target)

    def check_health(self, settings: dict[str, Any]) -> str | None:
        """What is wrong; empty if the check passes, and None if it could not be made."""
        try:
            from agent.steps.health import check_health
        except ImportError:  # the package is away for a while, as under pip
            return None
        # Its output is dropped: only a runner knows the secrets that would have to be masked.
        return check_health(settings, self.machine.layout, self.machine.deadline(), lambda _output: None)

    def announce(self, record: Record) -> None:
        from agent.run.announcement import announce

        announce(self.machine.layout, record)

    def publish(self, own: Record | None = None) -> None:
        from agent.state.view import publish

        publish(self.machine, own)
