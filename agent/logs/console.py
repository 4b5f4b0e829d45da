"""Progress for a person: live on a terminal, plain lines anywhere else."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import select
import threading
import time
from collections.abc import Mapping

from agent.terminal import Labels, paint, printable, shorten, wants_colour

_COLOURS = {"error": "red", "warning": "yellow"}
_FILE_ONLY = {"event", "level", "timestamp", "exception"}
_TOLD_IN_WORDS = {"run_failed"}
_ERASE_LINE = "\r\x1b[K"
_MOST_WAITING = 2000


class Console:
    """Writes from a thread of its own, so that a full or closed pipe can never hold up a signal."""

    def __init__(self) -> None:
        self.shows_events = True
        self.silent = False  # for commands whose own output scripts read
        self._began = time.monotonic()
        self._live, self._labels = "", Labels(24)
        self._waiting: queue.Queue[tuple[int, str]] = queue.Queue(_MOST_WAITING)
        self._started = threading.Lock()

    def event(self, level: str, fields: Mapping[str, object]) -> str:
        """Show an event, and return it as one plain line."""
        name = str(fields["event"]).replace("_", " ")
        details = "".join(f" {key}={_shown(v)}" for key, v in fields.items() if key not in _FILE_ONLY)
        if self.shows_events and level != "debug" and not self.silent and fields["event"] not in _TOLD_IN_WORDS:
            colour = _COLOURS.get(level, "green" if name.endswith(("succeeded", "delivered")) else "")
            self._put(2, f"{self._stamp()} {paint(name, colour, wants_colour(2))}{details}\n")
        return name + details

    def step_output(self, step: str, lines: list[str]) -> None:
        if not self.silent:
            prefix = paint(f"{self._stamp()} {printable(self._labels.of(step))} |", "dim", wants_colour(2))
            self._put(2, "".join(f"{prefix} {printable(line)}\n" for line in lines))

    def write(self, text: str, fd: int = 2) -> None:
        self._put(fd, text + "\n")

    def show_live(self, text: str) -> None:
        """Keep one line at the foot of a terminal."""
        if (text or self._live) and os.isatty(2) and os.environ.get("TERM") != "dumb" and not self.silent:
            with contextlib.suppress(OSError):
                self._live = shorten(printable(text), (os.get_terminal_size(2).columns or 80) - 1)
                self._put(2, _ERASE_LINE)

    def flush(self, seconds: float = 3) -> None:
        until = time.monotonic() + seconds
        while self._waiting.unfinished_tasks and self._started.locked() and time.monotonic() < until:
            time.sleep(0.001)

    def _stamp(self) -> str:
        elapsed = f"[{time.monotonic() - self._began:6.1f}s]"
        return elapsed if os.isatty(2) else f"bootstrap-agent {elapsed}"

    def _put(self, fd: int, text: str) -> None:
        if self._started.acquire(blocking=False):
            try:
                threading.Thread(target=self._pump, daemon=True).start()
            except RuntimeError:  # there is no thread to spare; the text waits for the next try
                self._started.release()
        with contextlib.suppress(queue.Full):
            self._waiting.put_nowait((fd, text))

    def _pump(self) -> None:
        while True:
            fd, text = self._waiting.get()
            if self._live and fd == 2:
                text = _ERASE_LINE + text + self._live
            data = text.encode("utf-8", "replace")
            with contextlib.suppress(OSError):
                while data:
                    select.select([], [fd], [])
                    with contextlib.suppress(BlockingIOError):
                        data = data[os.write(fd, data) :]
            self._waiting.task_done()


def _shown(value: object) -> str:
    if isinstance(value, str) and value.isprintable() and not set(value) & set(' "='):
        return value or '""'
    return printable(json.dumps(value, ensure_ascii=False, default=str))
