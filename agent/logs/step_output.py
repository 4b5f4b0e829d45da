"""What a step prints: masked, then kept in its log and echoed, both within bounds."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from agent.logs import console
from agent.redaction import SECRETS, MaskedStream

HEAD_BYTES = TAIL_BYTES = 1 << 20
ECHOED_BYTES, ECHOED_LINES = 64 << 10, 500  # cloud-init copies them to a slow serial console
LONGEST_ECHOED_LINE = 1000
_HELD_BACK = b"[its output stays on the instance, as an earlier run had a secret that cannot be masked now]\n"
_GAP = b"\n[bootstrap-agent: output was left out here]\n"


def held_back_log(path: Path) -> Path:
    """Takes the place of that step log for output that may hold a secret. Only `logs` reads it."""
    return path.with_suffix(".held")


class StepOutput:
    def __init__(self, path: Path, step: str, *, withheld: bool) -> None:
        self._path, self._step, self._withheld = path, step, withheld
        self._masked = MaskedStream(SECRETS)
        self._file: int | None = None
        self._echoed = self._echoed_lines = 0
        self._line = b""
        self._is_held_back = False

    def write(self, data: bytes) -> None:
        if self._withheld:
            return
        if SECRETS.withholds_output and not self._is_held_back:
            self._hold_back()
        self._take(self._masked.feed(data))

    def _hold_back(self) -> None:
        self._take(_HELD_BACK)
        self.close()
        self._path = held_back_log(self._path)
        self._is_held_back = True

    def close(self) -> None:
        self._take(self._masked.feed(b"", last=True))
        if self._line:
            self._echo(b"\n")
        if self._file is not None:
            with contextlib.suppress(OSError):
                self._trim(self._file, slack=0)
            os.close(self._file)
            self._file = None

    def _take(self, data: bytes) -> None:
        if data:
            with contextlib.suppress(OSError):  # a full disk costs the log, not the step
                self._keep(data)
            if not self._is_held_back:
                self._echo(data)

    def _keep(self, data: bytes) -> None:
        if self._file is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._file = os.open(self._path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        os.write(self._file, data)
        # The tail stays in the file rather than in memory, so that it is there after a kill.
        self._trim(self._file, slack=4 * TAIL_BYTES)

    @staticmethod
    def _trim(file: int, slack: int) -> None:
        size = os.fstat(file).st_size
        if size > HEAD_BYTES + len(_GAP) + TAIL_BYTES + slack:
            tail = os.pread(file, TAIL_BYTES, size - TAIL_BYTES)
            os.ftruncate(file, HEAD_BYTES)
            os.write(file, _GAP + tail)

    def _echo(self, data: bytes) -> None:
        room = ECHOED_BYTES - self._echoed
        if room <= 0:
            return
        self._echoed += len(data)
        *lines, self._line = (self._line + data[:room]).split(b"\n")
        if self._echoed >= ECHOED_BYTES or self._echoed_lines + len(lines) > ECHOED_LINES:
            shown = [*lines, self._line][: ECHOED_LINES - self._echoed_lines]
            lines, self._echoed = [*shown, b"[the rest is in: bootstrap-agent logs]"], ECHOED_BYTES
        self._echoed_lines += len(lines)
        # A progress bar redraws after each carriage return; only its last state is worth a line.
        last_states = [line.rstrip(b"\r").rpartition(b"\r")[2][:LONGEST_ECHOED_LINE] for line in lines]
        if last_states:
            console.step_output(self._step, [line.decode("utf-8", "replace") for line in last_states])
