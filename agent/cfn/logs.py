"""Writes the same log files as AWS's helpers, which templates ship to CloudWatch by name."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

from agent.errors import AgentError
from agent.host import files
from agent.host.layout import Layout
from agent.logs import console, copy_events, log
from agent.redaction import SECRETS
from agent.terminal import printable

LARGEST_FILE = 5 * 1024 * 1024
KEPT_FILES = 5
_LOG_NAMES = ("cfn-init.log", "cfn-init-cmd.log", "cfn-wire.log", "cfn-hup.log")
# A query may be a signature, and a proxy is asked for the whole URL, with any password.
_QUERY_OR_PASSWORD = re.compile(r"\?\S*|(?<=://)[^/\s]*@")


class LogFile:
    """The file is opened for each write, as several commands share it and any of them may rotate it."""

    def __init__(self, layout: Layout, name: str, mode: int = 0o644) -> None:
        self._path = layout.root / "var/log" / name
        self._mode = mode

    def note(self, level: str, message: str) -> str:
        """Add a line with the time. Return that line if it could not be written, and else nothing."""
        line = f"{_timestamp()} [{level.upper()}] {printable(SECRETS.mask(message))}"
        is_written = self.append(line.encode("utf-8", "replace") + b"\n")
        return "" if is_written else line

    def append(self, data: bytes) -> bool:
        """Tell whether the data could be written."""
        with contextlib.suppress(OSError):
            if self._path.stat().st_size + len(data) > LARGEST_FILE:
                self._rotate()

        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            fd = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, self._mode)
            with open(fd, "wb") as file:
                file.write(data)
        except OSError:
            return False
        return True

    def remove(self) -> None:
        """Remove the file and its rotated copies."""
        for age in range(KEPT_FILES + 1):
            files.remove(self._path_at(age))

    def _rotate(self) -> None:
        for age in reversed(range(KEPT_FILES)):
            with contextlib.suppress(FileNotFoundError):
                os.replace(self._path_at(age), self._path_at(age + 1))

    def _path_at(self, age: int) -> Path:
        """Return the path of the file after that many rotations."""
        if age == 0:
            return self._path
        return Path(f"{self._path}.{age}")


def _timestamp() -> str:
    now = time.time()
    milliseconds = int(now % 1 * 1000)
    date_and_time = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(now))
    return f"{date_and_time},{milliseconds:03}"


def command_log(layout: Layout) -> LogFile:
    return LogFile(layout, "cfn-init-cmd.log", 0o600)


def remove_logs(layout: Layout) -> None:
    """An image must not keep them. They hold what commands printed, and signals that a later instance did not send."""
    for name in _LOG_NAMES:
        LogFile(layout, name).remove()


def keep_logs(layout: Layout, name: str = "cfn-init.log", *, verbose: bool = False) -> None:
    """From now on, events go to that file, and each HTTP request to cfn-wire.log."""
    events = LogFile(layout, name)

    def copy(level: str, line: str) -> None:
        if level == "debug" and not verbose:
            return
        unwritten = events.note(level, line)
        if unwritten and console.silent:
            console.write(unwritten)

    copy_events(copy)

    wire = logging.getLogger("urllib3.connectionpool")
    wire.setLevel(logging.DEBUG)
    wire.handlers = [_WireHandler(LogFile(layout, "cfn-wire.log"))]


@contextlib.contextmanager
def logged(layout: Layout, name: str = "cfn-init.log", *, verbose: bool = False) -> Iterator[None]:
    """Wrap a command whose output scripts read: it prints no progress, and its failure is logged too."""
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
        self._file.note(record.levelname, _QUERY_OR_PASSWORD.sub("", record.getMessage()))
