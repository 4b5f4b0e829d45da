"""A short failure summary on the serial console, which EC2 keeps for a while after the instance is gone."""

from __future__ import annotations

import contextlib
import os
import select

from agent.deadline import Deadline
from agent.signals.listener import Answer, Listener
from agent.state.record import DELIVERED, NOT_NEEDED
from agent.state.summary import Summary, runs_of
from agent.state.view import status_view


class SerialConsole(Listener):
    target = "console"

    def send(self, deadline: Deadline) -> Answer:
        record = self.ledger.record
        view = runs_of(status_view(self.layout, record))[record.phase]
        lines = Summary(self.layout).failure(record.phase, view).splitlines()
        text = "".join(f"bootstrap-agent: {line}\n" for line in lines).encode()
        brief = deadline.at_most(3)
        try:
            flags = os.O_WRONLY | os.O_APPEND | os.O_NOCTTY | os.O_NONBLOCK
            with open(os.open(self.layout.root / "dev/console", flags), "wb", buffering=0) as console:
                while text and not brief.stopped():
                    select.select([], [console], [], brief.remaining())
                    with contextlib.suppress(BlockingIOError):
                        text = text[os.write(console.fileno(), text) :]
        except OSError:
            return Answer(NOT_NEEDED, "there is no console")
        return Answer(DELIVERED)
