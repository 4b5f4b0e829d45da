"""The log files that AWS's helpers write, which templates ship to CloudWatch by name."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import time
from collections.abc import Iterator

from agent.errors import AgentError
from agent.host import files
from agent.host.layout import Layout
from agent.logs import console, copy_events, log
from agent.redaction import SECRETS
from agent.terminal import printable

LARGEST_FILE = 5 << 20
KEPT_FILES = 5


class LogFile:
    """Opened for each write, as several commands share it and any of them may rotate it."""

    def __init__(self, layout: Layout, name: str, mode: int = 0o644) -> None:
        self._path, self._mode = layout.root / "var/log" / name, mode

    def note(self, level: str, message: str) -> str:
        """Returns the line if it could not be written."""
        now = time.time()
        stamp = f"{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(now))},{int(now % 1 * 1000):03}"
        line = f"{stamp} [{level.upper()}] {printable(SECRETS.mask(message))}"
        return "" if self.append(line.encode("utf-8", "replace") + b"\n") else line

    def append(self, data: bytes) -> bool:
        with contextlib.suppress(OSError):
            if self._path.stat().st_size + len(data) > LARGEST_FILE:
                self._rotate()
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with open(os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, self._mode), "wb") as file:
                file.write(data)
        except OSError:
            return False
        return True

    def _rotate(self) -> None:
        names = [str(self._path), *(f"{self._path}.{number + 1}" for number in range(KEPT_FILES))]
        for newer, older in reversed(list(zip(names, names[1:]))):
            with contextlib.suppress(FileNotFoundError):
                os.replace(newer, older)


def command_log(layout: Layout) -> LogFile:
    return LogFile(layout, "cfn-init-cmd.log", 0o600)


def remove_logs(layout: Layout) -> None:
    """With their rotated copies. They hold what commands printed, and signals that a later instance did not send."""
    for name in ("cfn-init.log", "cfn-init-cmd.log", "cfn-wire.log", "cfn-hup.log"):
        for suffix in ("", *(f".{number + 1}" for number in range(KEPT_FILES))):
            files.remove(layout.root / "var/log" / f"{name}{suffix}")


def keep_logs(layout: Layout, name: str = "cfn-init.log", *, verbose: bool = False) -> None:
    """From now on, events go to that file, and each HTTP request to cfn-wire.log."""
    events = LogFile(layout, name)

    def copy(level: str, line: str) -> None:
        unwritten = (verbose or level != "debug") and events.note(level, line)
        if unwritten and console.silent:
            console.write(unwritten)

    copy_events(copy)
    wire = logging.getLogger("urllib3.connectionpool")
    wire.setLevel(logging.DEBUG)
    wire.handlers = [_WireHandler(LogFile(layout, "cfn-wire.log"))]


@contextlib.contextmanager
def logged(layout: Layout, name: str = "cfn-init.log", *, verbose: bool = False) -> Iterator[None]:
    """For a command whose output scripts read: it prints no progress, and its failure is logged too."""
    console.silent = True
    keep_logs(layout, name, verbose=verbose)
    try:
        yield
    except AgentError as error:
        log.error("command_failed", error=error.message)
        raise


class _WireHandler(logging.Handler):
    def __init__(self, file: LogFile) -> None:
        super().__init__()
        self._file = file

    def emit(self, record: logging.LogRecord) -> None:
        # A query may be a signature, and a proxy is asked for the whole URL, with any password.
        self._file.note(record.levelname, re.sub(r"\?\S*|(?<=://)[^/\s]*@", "", record.getMessage()))
