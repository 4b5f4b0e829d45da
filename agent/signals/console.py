"""A short failure summary on the serial console, which EC2 keeps for a while after the instance is gone."""

from __future__ import annotations

import contextlib
import os
import re
import select
from pathlib import Path

from agent.deadline import Deadline
from agent.host.identity import read_word
from agent.promise.delivery import Answer
from agent.promise.record import DELIVERED, NOT_NEEDED
from agent.signals.diagnostics import gather
from agent.signals.listener import Listener
from agent.state.summary import Summary, runs_of
from agent.state.view import status_view


class SerialConsole(Listener):
    target = "console"

    def send(self, deadline: Deadline) -> Answer:
        record, layout = self.run.record, self.machine.layout
        gather(self.run, self.aws)  # here, as this is the first to show it; the evidence comes next
        view = runs_of(status_view(self.machine, record))[record.phase]
        lines = Summary(layout, for_later=True).failure(record.phase, view).splitlines()
        text = "".join(f"bootstrap-agent: {line}\n" for line in lines).encode()
        written = [_write(device, text, deadline.at_most(2)) for device in _consoles(layout.root)]
        return Answer(DELIVERED) if any(written) else Answer(NOT_NEEDED, "there is no console")


def _consoles(root: Path) -> list[Path]:
    """/dev/console is only the last that the kernel was given. Some images name the serial port, then tty0."""
    *others, last = read_word(root / "sys/class/tty/console/active").split() or [""]
    serial = [name for name in others if not re.fullmatch(r"tty\d+", name)] if re.fullmatch(r"tty\d+", last) else []
    return [root / "dev" / name for name in (*serial, "console")]


def _write(device: Path, text: bytes, deadline: Deadline) -> bool:
    try:
        with open(os.open(device, os.O_WRONLY | os.O_APPEND | os.O_NOCTTY | os.O_NONBLOCK), "wb", buffering=0) as file:
            while text and not deadline.stopped():
                select.select([], [file], [], deadline.remaining())
                with contextlib.suppress(BlockingIOError):
                    text = text[os.write(file.fileno(), text) :]
    except OSError:
        return False
    return True
