"""Writes a run's state. Only the holder of the run's lock has a Ledger."""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from typing import Any

from agent.errors import AgentError, explain
from agent.host.durable import make_directories, write_file
from agent.host.layout import Layout
from agent.host.locks import Lock
from agent.state.record import (
    DAMAGE,
    FAILED,
    FORMAT,
    ON_TERMINATE,
    RUNNING,
    SUCCEEDED,
    Reason,
    Record,
    Signal,
    StepState,
    to_json,
)
from agent.state.request import Request, request_from_json
from agent.state.store import WITNESS, Store, Unreadable
from agent.state.view import status_view

RESERVED_BYTES = 1 << 20


def stored_request(store: Store) -> Request | None:
    try:
        return request_from_json(store.private("request"))
    except (Unreadable, *DAMAGE):
        return None


def publish(layout: Layout, own: Record | None = None) -> None:
    """Bring status.json up to date. It is a copy for other tools: `status` reads the records themselves."""
    lock = Lock(layout.runtime / "status.lock")
    with contextlib.suppress(OSError):
        if lock.acquire(1):
            try:
                text = _encoded(status_view(layout, own), indent=1)
                if not (layout.status.exists() and layout.status.read_bytes() == text):
                    write_file(layout.status, text)
            finally:
                lock.release()


class Ledger:
    def __init__(self, store: Store, record: Record, request: Request) -> None:
        self.store, self.layout = store, store.layout
        self.record, self.request = record, request
        self.write_error: AgentError | None = None  # the first one; a run that has one cannot succeed
        # A full disk is a usual reason to remove an instance, so it must not keep one from draining.
        self._needs_disk = record.phase != ON_TERMINATE
        self._reserve = store.directory / "reserve"
        self._journal: int | None = None
        self._lock = threading.RLock()

    def elapsed(self) -> float:
        return round(time.monotonic() - self.record.origin, 3)

    def begin(self) -> None:
        """Store a new run, with disk space set aside for its verdict."""
        try:
            make_directories(self.store.directory)
            with open(self._reserve, "wb") as file:
                file.write(os.urandom(RESERVED_BYTES))  # zeros take no room on a disk that compresses
        except OSError as error:
            self._note_failure(error)
        self.update_request()
        self.update()

    def has_reserve(self) -> bool:
        return self._reserve.exists() or not self._needs_disk

    def update(self, **changes: Any) -> None:
        with self._lock:
            self.record = self.record._replace(**changes)
            try:
                self._save(self.record)
            except OSError as error:
                self._note_failure(error)
                self._spill()

    def update_request(self, **changes: Any) -> None:
        with self._lock:
            self.request = self.request._replace(**changes)
            data = to_json(self.request)
            with contextlib.suppress(OSError):
                write_file(self.store.runtime / "request.json", _encoded(data), 0o600, sync=False)
            self.save_private("request", data)

    def update_watch(self, **changes: Any) -> None:
        with self._lock:
            if (watch := self.request.watch._replace(**changes)) != self.request.watch:
                self.update_request(watch=watch)

    def save_private(self, name: str, data: object) -> None:
        with self._lock:
            try:
                write_file(self.store.directory / f"{name}.json", _encoded(data), 0o600)
            except OSError as error:
                self._note_failure(error)

    def warn(self, warning: str) -> bool:
        """Keep a warning for `status`. Tells whether it is new."""
        with self._lock:
            if warning in self.record.warnings:
                return False
            self.update(warnings=(*self.record.warnings, warning))
            return True

    def open_journal(self, steps: list[StepState]) -> list[StepState]:
        """Start the journal, or go on with the stored one if the record is `planned`. Returns each step's state."""
        path = self.store.journal_path
        try:
            if self.record.planned:
                stored = self.store.steps()
                if [step.name for step in stored] != [step.name for step in steps]:
                    raise Unreadable(path)
                os.truncate(path, path.read_bytes().rindex(b"\n") + 1)
                steps = stored
            else:
                write_file(path, _encoded({"format": FORMAT, "steps": [(s.name, s.kind) for s in steps]}))
            self._journal = os.open(path, os.O_WRONLY | os.O_APPEND)
        except OSError as error:
            self._note_failure(error)
        return steps

    def note_step(self, index: int, step: StepState, *, sync: bool) -> None:
        """One appended line, so that the cost of a step does not grow with their number."""
        line = _encoded([index, to_json(step)])
        with self._lock:
            if self._journal is None:
                return
            try:
                if os.write(self._journal, line) != len(line):
                    raise OSError(28, os.strerror(28))
                if sync:
                    os.fsync(self._journal)
            except OSError as error:
                self._journal = None  # a line after a torn one would damage the whole journal
                self._note_failure(error)

    def decide(self, reason: Reason | None, outbox: dict[str, tuple[str, ...]], **changes: Any) -> None:
        """Store the verdict with its outbox in one write, unless there is one already."""
        with self._lock:
            if self.record.state != RUNNING:
                return

            def decided(reason: Reason | None) -> Record:
                state = FAILED if reason else SUCCEEDED
                signals = tuple(map(Signal, outbox[state]))
                changes.setdefault("seconds", self.elapsed())
                return self.record._replace(state=state, reason=reason, signals=signals, **changes)

            if not reason and not self.write_error:
                try:
                    self._save_verdict(decided(None))
                    self.record = decided(None)
                    with contextlib.suppress(OSError):
                        (self.store.directory / f"{WITNESS}{self.record.instance_id}").touch()
                    return
                except OSError as error:
                    self._note_failure(error)
            self.record = decided(reason or (Reason.of(self.write_error) if self.write_error else None))
            try:
                self._save_verdict(self.record)
            except OSError:
                self._spill()

    def update_signal(self, new: Signal) -> bool:
        """Tells whether anything changed."""
        with self._lock:
            if any(old._replace(at=new.at) == new for old in self.record.signals):
                return False
            new = new._replace(
                at=self.elapsed() if self.record.boot == self.record.delivery_boot else self.record.seconds
            )
            self.update(signals=tuple(new if old.target == new.target else old for old in self.record.signals))
            return True

    def publish(self) -> None:
        publish(self.layout, self.record)

    def _save(self, record: Record) -> None:
        write_file(self.store.record_path, _encoded({"format": FORMAT, **to_json(record)}))
        self.store.spill_path.unlink(missing_ok=True)

    def _save_verdict(self, record: Record) -> None:
        try:
            self._save(record)
        except OSError:
            self._reserve.unlink()
            self._save(record)
        with contextlib.suppress(OSError):  # the markers and the signals' states need room too
            self._reserve.unlink()

    def _spill(self) -> None:
        with contextlib.suppress(OSError):
            write_file(self.store.spill_path, _encoded({"format": FORMAT, **to_json(self.record)}), sync=False)

    def _note_failure(self, error: OSError) -> None:
        cause = explain(error, "state_unwritable")
        failure = AgentError(cause.code, f"cannot store the run's state: {cause.message}", cause.hint)
        if self._needs_disk:
            self.write_error = self.write_error or failure


def _encoded(data: object, indent: int | None = None) -> bytes:
    return json.dumps(data, indent=indent).encode() + b"\n"
