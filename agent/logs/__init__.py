"""Logs events with fields. Each is masked once, and then sent to the file, the journal and the console."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import MutableMapping
from pathlib import Path
from typing import Any, Callable, NoReturn

import structlog

from agent.logs.console import Console
from agent.redaction import SECRETS
from agent.terminal import STDERR, printable

LARGEST_FILE = 16 << 20
_JOURNAL_SOCKET = "/run/systemd/journal/socket"
_JOURNAL_PRIORITIES = {"error": 3, "warning": 4, "info": 6, "debug": 7}


def _masked(value: object) -> object:
    if value is None or isinstance(value, (int, float)):
        return value
    if isinstance(value, dict):
        return {key: _masked(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_masked(item) for item in value]
    return SECRETS.mask(str(value))


class _Outputs:
    """The last structlog processor. No output's failure reaches the caller."""

    def __init__(self) -> None:
        self.fd: int | None = None
        self.send_to_journal: Callable[..., None] | None = None
        self.copy: Callable[[str, str], None] | None = None
        self.context: dict[str, str] = {}

    def __call__(self, _logger: object, level: str, event: MutableMapping[str, Any]) -> NoReturn:
        fields = {key: _masked(value) for key, value in event.items()}
        line = console.event(level, fields)
        if self.copy:
            self.copy(level, line)

        fields.update(self.context)
        self._write_to_file(fields)
        self._write_to_journal(level, line, fields)
        raise structlog.DropEvent

    def _write_to_file(self, fields: dict[str, object]) -> None:
        if self.fd is None:
            return

        # Several processes append to the file, and a single write keeps their lines apart.
        with contextlib.suppress(OSError):
            os.write(self.fd, json.dumps(fields, default=str).encode() + b"\n")

    def _write_to_journal(self, level: str, line: str, fields: dict[str, object]) -> None:
        if self.send_to_journal is None:
            return

        with contextlib.suppress(OSError, ValueError):
            journal_fields = {f"BOOTSTRAP_{key.upper()}": printable(str(value)) for key, value in fields.items()}
            self.send_to_journal(
                line,
                PRIORITY=_JOURNAL_PRIORITIES[level],
                SYSLOG_IDENTIFIER="bootstrap-agent",
                **journal_fields,
            )


console = Console()
_outputs = _Outputs()
log: structlog.typing.FilteringBoundLogger = structlog.wrap_logger(
    structlog.ReturnLogger(),
    processors=[
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso", utc=True),
        structlog.processors.format_exc_info,
        _outputs,
    ],
    cache_logger_on_first_use=True,
)


def copy_events(receiver: Callable[[str, str], None]) -> None:
    """Give each event's level and masked line to the receiver as well. The receiver must not raise."""
    _outputs.copy = receiver


def open_log(path: Path) -> None:
    """Open the file, or open it anew: a step may have mounted a disk over it."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and path.stat().st_size > LARGEST_FILE:
            path.replace(f"{path}.1")

        fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        if _outputs.fd is None:
            _outputs.fd = fd
        else:
            # The descriptor keeps its number, as other threads may be writing to it.
            os.dup2(fd, _outputs.fd, inheritable=False)
            os.close(fd)


def start_logging(path: Path, **context: str) -> None:
    """Log to that file and to the journal. The context is added to every event."""
    _outputs.context = context
    open_log(path)
    _open_journal()


def _open_journal() -> None:
    try:
        # systemd-python is an optional extra.
        from systemd import journal
    except ImportError:
        return
    if not os.path.exists(_JOURNAL_SOCKET):
        return

    _outputs.send_to_journal = journal.send
    # Under a unit, stderr is the journal too, which would then hold each event twice.
    console.shows_events = not _is_stderr_the_journal()


def _is_stderr_the_journal() -> bool:
    stderr = os.fstat(STDERR)
    return os.environ.get("JOURNAL_STREAM") == f"{stderr.st_dev}:{stderr.st_ino}"
