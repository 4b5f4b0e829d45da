"""Events with fields, masked once and then sent to the file, the journal and the console."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import MutableMapping
from pathlib import Path
from typing import Any, Callable

import structlog

from agent.logs.console import Console
from agent.redaction import SECRETS
from agent.terminal import printable

LARGEST_FILE = 16 << 20
_PRIORITIES = {"error": 3, "warning": 4, "info": 6, "debug": 7}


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
        self.file: int | None = None
        self.journal: Any = None
        self.copy: Callable[[str, str], None] | None = None
        self.context: dict[str, str] = {}

    def __call__(self, _logger: object, level: str, event: MutableMapping[str, Any]) -> Any:
        fields = {key: _masked(value) for key, value in event.items()}
        line = console.event(level, fields)
        if self.copy:
            self.copy(level, line)
        fields.update(self.context)
        with contextlib.suppress(OSError):
            if self.file is not None:
                os.write(self.file, json.dumps(fields, default=str).encode() + b"\n")
        with contextlib.suppress(OSError, ValueError):
            if self.journal:
                extra = {f"BOOTSTRAP_{key.upper()}": printable(str(value)) for key, value in fields.items()}
                self.journal(line, PRIORITY=_PRIORITIES[level], SYSLOG_IDENTIFIER="bootstrap-agent", **extra)
        raise structlog.DropEvent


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
    """Give it each event's level and masked line as well. It must not raise."""
    _outputs.copy = receiver


def open_log(path: Path) -> None:
    """Open the file, or open it anew: a step may have mounted a disk over it."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and path.stat().st_size > LARGEST_FILE:
            path.replace(f"{path}.1")
        file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        if _outputs.file is None:
            _outputs.file = file
        else:  # under the same number, as other threads may be writing
            os.dup2(file, _outputs.file, inheritable=False)
            os.close(file)


def start_logging(path: Path, **context: str) -> None:
    _outputs.context = context
    open_log(path)
    with contextlib.suppress(ImportError):
        from systemd import journal

        if os.path.exists("/run/systemd/journal/socket"):
            _outputs.journal = journal.send
            # Under a unit, stderr is the journal too, which would then hold each event twice.
            stderr = os.fstat(2)
            console.shows_events = os.environ.get("JOURNAL_STREAM") != f"{stderr.st_dev}:{stderr.st_ino}"
