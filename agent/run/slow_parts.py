"""The parts that need structlog or requests, and so are loaded only after the guard is armed.

`Parts.set_up` imports this module before any step runs. A step may delete the agent's site-packages, so whatever
a failure needs is imported at the top: here, or in a module that this one imports.
"""

from __future__ import annotations

from agent.aws.connection import Aws, allow_only_reports
from agent.aws.imds import Imds
from agent.host import process, systemd
from agent.host.machine import Machine
from agent.logs import console, log, start_logging
from agent.promise.record import Record
from agent.redaction import SECRETS
from agent.signals.discovery import Discovery
from agent.signals.listener import Listener
from agent.signals.listeners import LISTENERS
from agent.state.request import Request, restore_environment
from agent.state.store import Store
from agent.state.summary import Summary
from agent.terminal import STDERR, wants_colour


class SlowParts:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    def set_up(self, request: Request, log_context: dict[str, str]) -> None:
        start_logging(self._machine.layout.agent_log, **log_context)
        restore_environment(request)
        if request.flags.report_only:
            allow_only_reports()
        for url in (request.source, request.listening.wait_handle, *request.environment.values()):
            SECRETS.add_url(url)
        process.protect_from_oom()

    def imds(self) -> Imds:
        return Imds()

    def discovery(self, store: Store | None) -> Discovery:
        return Discovery(Aws(self._machine.layout.runtime), store, self._machine.jitter)

    def listener(self, target: str) -> type[Listener] | None:
        return LISTENERS.get(target)

    def announce(self, record: Record) -> None:
        """Tell systemd, the log and the terminal of a verdict."""
        if record.reason is None:
            systemd.show_status(record.state)
            log.info("run_succeeded", seconds=round(record.seconds, 2))
            return

        systemd.show_status(f"{record.state}: {record.reason.message}")
        # The log file and the journal get the fields. The person gets one message, laid out for reading.
        fields = record.reason._asdict()
        log.error("run_failed", **{key: value for key, value in fields.items() if value})
        summary = Summary(self._machine.layout, colour=wants_colour(STDERR))
        console.write(summary.error(fields))
