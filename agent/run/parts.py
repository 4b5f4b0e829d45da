"""What the core works with, beside its machine. `rehearse` and the simulation bring their own.

A run is stored, and its guard armed, before any slow import. So the methods here import late: `slow_parts` for
structlog and requests, and the engine and the steps for yaml and jinja2.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable

from agent.deadline import Deadline
from agent.host.machine import Machine
from agent.promise.phases import LAUNCH, PHASES
from agent.promise.record import Record
from agent.promise.standing import is_foreign
from agent.run.ownership import drop_foreign_state
from agent.run.register_start import begin_register
from agent.state.request import Request
from agent.state.run import Run
from agent.state.store import Store
from agent.state.view import publish

if TYPE_CHECKING:
    from agent.aws.connection import Aws
    from agent.aws.imds import Imds
    from agent.engine.engine import Engine
    from agent.engine.limits import Limits
    from agent.run.slow_parts import SlowParts
    from agent.signals.discovery import Discovery
    from agent.signals.listener import Listener


class Parts:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine

    def store(self, phase: str) -> Store:
        return Store(self.machine.layout, phase)

    def records(self) -> dict[str, Record]:
        """The latest run of each phase on this instance."""
        records = {}
        for phase in PHASES:
            record = self.store(phase).peek()
            if record and not is_foreign(record, self.machine.firmware_id):
                records[record.phase] = record
        return records

    def drop_foreign_state(self) -> None:
        drop_foreign_state(self.machine)

    def publish(self, own: Record | None = None) -> None:
        publish(self.machine, own)

    def begin_register(self, launch: Run, deadline: Deadline) -> bool:
        return begin_register(self, launch, deadline)

    # The parts that need structlog or requests.

    def _slow_parts(self) -> SlowParts:
        from agent.run.slow_parts import SlowParts

        return SlowParts(self.machine)

    def set_up(self, request: Request, **context: str) -> None:
        """Give this process its log, the environment that the run was started with, and all that a failure needs."""
        self._slow_parts().set_up(request, context)

    def imds(self) -> Imds:
        return self._slow_parts().imds()

    def discovery(self, store: Store | None) -> Discovery:
        return self._slow_parts().discovery(store)

    def listener(self, target: str) -> type[Listener] | None:
        return self._slow_parts().listener(target)

    def announce(self, record: Record) -> None:
        self._slow_parts().announce(record)

    # The parts that load the config or a step kind. The guard needs them only for a health report.

    def save_local_config(self, run: Run) -> None:
        from agent.engine.preparation import save_local_config

        save_local_config(run)

    def engine(self, run: Run, aws: Aws, limits: Limits, before_command: Callable[[], None]) -> Engine:
        from agent.engine.engine import Engine

        return Engine(run, aws, limits, before_command)

    def check_health(self, settings: dict[str, Any]) -> str | None:
        """What is wrong; empty if the check passes, and None if it could not be made."""
        try:
            from agent.steps.health import check_health
        except ImportError:  # The package is away for a while, as under pip.
            return None
        # The check's output is dropped: only a runner knows the secrets that would have to be masked.
        return check_health(settings, self.machine.layout, self.machine.deadline(), lambda _output: None)

    def renew_health_values(self, request: Request, aws: Aws, deadline: Deadline) -> None:
        from agent.engine.health_values import look_up_again

        look_up_again(self.store(LAUNCH), request, aws, deadline)
