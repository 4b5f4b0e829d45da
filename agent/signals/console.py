"""Writes a short summary of a failure to the serial console, which EC2 keeps for a while after the instance is gone."""

from __future__ import annotations

import os
import re
from pathlib import Path

from agent.deadline import Deadline
from agent.host.identity import read_stripped
from agent.promise.delivery import Answer
from agent.promise.record import DELIVERED, NOT_NEEDED
from agent.signals.diagnostics import gather
from agent.signals.listener import Listener
from agent.state.summary import Summary, runs_of
from agent.state.view import status_view
from agent.writing import write_all

_WRITE_SECONDS = 2
_SCREEN = re.compile(r"tty\d+")


class SerialConsole(Listener):
    target = "console"

    def send(self, deadline: Deadline) -> Answer:
        # The diagnostics are gathered here, as this is the first listener to show them. The evidence comes next.
        gather(self.run, self.aws)
        text = self._summary()

        answer = Answer(NOT_NEEDED, "there is no console")
        for device in _consoles(self.machine.layout.root):
            try:
                _write(device, text, deadline.at_most(_WRITE_SECONDS))
            except OSError:
                continue
            answer = Answer(DELIVERED)
        return answer

    def _summary(self) -> bytes:
        record = self.run.record
        view = runs_of(status_view(self.machine, record))[record.phase]
        summary = Summary(self.machine.layout, for_later=True).failure(record.phase, view)
        return "".join(f"bootstrap-agent: {line}\n" for line in summary.splitlines()).encode()


def _consoles(root: Path) -> list[Path]:
    """/dev/console is only the last console that the kernel was given. Some images name the serial port, then tty0."""
    active = read_stripped(root / "sys/class/tty/console/active").split()

    names = []
    if active and _SCREEN.fullmatch(active[-1]):
        names = [name for name in active if not _SCREEN.fullmatch(name)]
    names.append("console")
    return [root / "dev" / name for name in names]


def _write(device: Path, text: bytes, deadline: Deadline) -> None:
    descriptor = os.open(device, os.O_WRONLY | os.O_APPEND | os.O_NOCTTY | os.O_NONBLOCK)
    try:
        write_all(descriptor, text, deadline)
    finally:
        os.close(descriptor)
