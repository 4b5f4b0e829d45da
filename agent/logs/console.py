"""Shows progress to a person: live on a terminal, and as plain lines anywhere else."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import threading
import time
from collections.abc import Mapping

from agent.terminal import ERASE_LINE, STDERR, Labels, is_live_terminal, paint, printable, shorten, wants_colour
from agent.writing import write_all

_LEVEL_COLOURS = {"error": "red", "warning": "yellow"}
_FIELDS_NOT_SHOWN = {"event", "level", "timestamp", "exception"}
# The console gets these events as sentences, from the code that logs them.
_EVENTS_NOT_SHOWN = {"run_failed"}
_MOST_QUEUED = 2000
_STEP_LABEL_WIDTH = 24
_DEFAULT_COLUMNS = 80
_FLUSH_POLL_SECONDS = 0.001


class Console:
    """Writes from a thread of its own, so that a full or closed pipe can never hold up a signal."""

    def __init__(self) -> None:
        self.shows_events = True
        self.silent = False  # Commands whose own output is read by scripts set this.
        self._began = time.monotonic()
        self._live_line = ""
        self._labels = Labels(_STEP_LABEL_WIDTH)
        self._queue: queue.Queue[tuple[int, str]] = queue.Queue(_MOST_QUEUED)
        self._writer_started = threading.Lock()

    def event(self, level: str, fields: Mapping[str, object]) -> str:
        """Show an event, and return it as one plain line."""
        event = str(fields["event"])
        name = event.replace("_", " ")
        details = _format_details(fields)

        if self._should_show(level, event):
            painted = paint(name, _colour_of(level, name), wants_colour(STDERR))
            self._enqueue(STDERR, f"{self._timestamp()} {painted}{details}\n")
        return name + details

    def step_output(self, step: str, lines: list[str]) -> None:
        if self.silent:
            return

        label = printable(self._labels.of(step))
        prefix = paint(f"{self._timestamp()} {label} |", "dim", wants_colour(STDERR))
        self._enqueue(STDERR, "".join(f"{prefix} {printable(line)}\n" for line in lines))

    def write(self, text: str, fd: int = STDERR) -> None:
        self._enqueue(fd, text + "\n")

    def show_live(self, text: str) -> None:
        """Keep one line at the foot of a terminal. Empty text removes it."""
        if not text and not self._live_line:
            return
        if self.silent or not is_live_terminal(STDERR):
            return

        with contextlib.suppress(OSError):
            columns = os.get_terminal_size(STDERR).columns or _DEFAULT_COLUMNS
            self._live_line = shorten(printable(text), columns - 1)
            self._enqueue(STDERR, ERASE_LINE)

    def flush(self, seconds: float = 3) -> None:
        until = time.monotonic() + seconds
        while self._is_writing() and time.monotonic() < until:
            time.sleep(_FLUSH_POLL_SECONDS)

    def _is_writing(self) -> bool:
        return self._queue.unfinished_tasks > 0 and self._writer_started.locked()

    def _should_show(self, level: str, event: str) -> bool:
        if self.silent or not self.shows_events:
            return False
        return level != "debug" and event not in _EVENTS_NOT_SHOWN

    def _timestamp(self) -> str:
        elapsed = f"[{time.monotonic() - self._began:6.1f}s]"
        if os.isatty(STDERR):
            return elapsed
        return f"bootstrap-agent {elapsed}"

    def _enqueue(self, fd: int, text: str) -> None:
        self._start_writer()
        with contextlib.suppress(queue.Full):
            self._queue.put_nowait((fd, text))

    def _start_writer(self) -> None:
        is_first = self._writer_started.acquire(blocking=False)
        if not is_first:
            return

        try:
            threading.Thread(target=self._write_queued, daemon=True).start()
        except RuntimeError:
            # There is no thread to spare. The text stays queued until the next try.
            self._writer_started.release()

    def _write_queued(self) -> None:
        while True:
            fd, text = self._queue.get()
            if self._live_line and fd == STDERR:
                text = ERASE_LINE + text + self._live_line

            with contextlib.suppress(OSError):
                write_all(fd, text.encode("utf-8", "replace"))
            self._queue.task_done()


def _colour_of(level: str, name: str) -> str:
    if level in _LEVEL_COLOURS:
        return _LEVEL_COLOURS[level]
    if name.endswith(("succeeded", "delivered")):
        return "green"
    return ""


def _format_details(fields: Mapping[str, object]) -> str:
    details = ""
    for key, value in fields.items():
        if key not in _FIELDS_NOT_SHOWN:
            details += f" {key}={_format_value(value)}"
    return details


def _format_value(value: object) -> str:
    if isinstance(value, str) and _is_bare_word(value):
        return value
    return printable(json.dumps(value, ensure_ascii=False, default=str))


def _is_bare_word(text: str) -> bool:
    return text != "" and text.isprintable() and set(text).isdisjoint(' "=')
