"""Masks what a step prints, and then keeps it in the step's log and echoes it, both within bounds."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from agent.logs import console
from agent.redaction import SECRETS, MaskedStream
from agent.writing import write_all

# A long log keeps its start and its end.
HEAD_BYTES = 1 << 20
TAIL_BYTES = 1 << 20
# While the step runs, its log may grow by this much more, so that it is seldom rewritten.
_SLACK_BYTES = 4 * TAIL_BYTES

# Little is echoed, as cloud-init copies it to a slow serial console.
ECHOED_BYTES = 64 << 10
ECHOED_LINES = 500
LONGEST_ECHOED_LINE = 1000

_HELD_BACK_NOTE = b"[its output stays on the instance, as an earlier run had a secret that cannot be masked now]\n"
_GAP_NOTE = b"\n[bootstrap-agent: output was left out here]\n"
_END_OF_ECHO_NOTE = b"[the rest is in: bootstrap-agent logs]"


def held_back_log(path: Path) -> Path:
    """Return the file that replaces a step's log for output that may hold a secret. Only `logs` reads it."""
    return path.with_suffix(".held")


class StepOutput:
    def __init__(self, path: Path, step: str, *, withheld: bool) -> None:
        self._log = _Log(path)
        self._echo = _Echo(step)
        self._masked = MaskedStream(SECRETS)
        self._is_withheld = withheld
        self._is_held_back = False

    def write(self, data: bytes) -> None:
        if self._is_withheld:
            return

        if SECRETS.withholds_output and not self._is_held_back:
            self._hold_back()
        self._write_masked(self._masked.feed(data))

    def close(self) -> None:
        self._write_masked(self._masked.feed(b"", last=True))
        self._echo.finish_line()
        self._log.close()

    def _hold_back(self) -> None:
        self._write_masked(_HELD_BACK_NOTE)
        self.close()
        self._log = _Log(held_back_log(self._log.path))
        self._is_held_back = True

    def _write_masked(self, data: bytes) -> None:
        if not data:
            return

        # A full disk costs the log, not the step.
        with contextlib.suppress(OSError):
            self._log.append(data)
        if not self._is_held_back:
            self._echo.write(data)


class _Log:
    """A file of bounded size, which is made at the first write."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._fd: int | None = None

    def append(self, data: bytes) -> None:
        if self._fd is None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._fd = os.open(self.path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)

        write_all(self._fd, data)
        # The tail stays in the file rather than in memory, so that it is there after a kill.
        _cut_out_middle(self._fd, slack=_SLACK_BYTES)

    def close(self) -> None:
        if self._fd is None:
            return

        with contextlib.suppress(OSError):
            _cut_out_middle(self._fd, slack=0)
        os.close(self._fd)
        self._fd = None


def _cut_out_middle(fd: int, slack: int) -> None:
    size = os.fstat(fd).st_size
    if size <= HEAD_BYTES + len(_GAP_NOTE) + TAIL_BYTES + slack:
        return

    tail = os.pread(fd, TAIL_BYTES, size - TAIL_BYTES)
    os.ftruncate(fd, HEAD_BYTES)
    write_all(fd, _GAP_NOTE + tail)


class _Echo:
    """Shows the start of a step's output on the console, in whole lines."""

    def __init__(self, step: str) -> None:
        self._step = step
        self._bytes_left = ECHOED_BYTES
        self._lines_left = ECHOED_LINES
        self._unfinished_line = b""

    def write(self, data: bytes) -> None:
        if self._bytes_left <= 0:
            return

        text = self._unfinished_line + data[: self._bytes_left]
        self._bytes_left -= len(data)
        lines = text.split(b"\n")
        self._unfinished_line = lines.pop()

        if self._bytes_left <= 0 or len(lines) > self._lines_left:
            lines.append(self._unfinished_line)
            lines = lines[: self._lines_left]
            lines.append(_END_OF_ECHO_NOTE)
            self._bytes_left = 0
        self._lines_left -= len(lines)

        if lines:
            console.step_output(self._step, [_last_drawn(line) for line in lines])

    def finish_line(self) -> None:
        if self._unfinished_line:
            self.write(b"\n")


def _last_drawn(line: bytes) -> str:
    """A progress bar redraws after each carriage return, and only its last state is worth a line."""
    drawings = line.rstrip(b"\r").split(b"\r")
    return drawings[-1][:LONGEST_ECHOED_LINE].decode("utf-8", "replace")
