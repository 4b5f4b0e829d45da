"""The files of one phase's latest run. Reading needs no root, no lock and no network. Only a `Run` writes."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Callable, TypeVar

from agent.errors import AgentError, is_our_trouble
from agent.host.anchor import Anchor
from agent.host.layout import Layout
from agent.promise.phases import PHASES
from agent.promise.record import RUNNING, Record, StepState
from agent.state.formats import DAMAGE, FORMAT, encoded, record_from_json, request_from_json, step_from_json, to_json
from agent.state.request import Request

RESERVED_BYTES = 1 << 20
# The userdata's variables: those that a step mentions, and all of them on their way to a detached runner.
EXPORTED = "exported"
INHERITED = "inherited"
_WITNESS = "succeeded-on-"
_JOURNAL = "steps.jsonl"
T = TypeVar("T")


class Unreadable(AgentError):
    def __init__(self, path: object) -> None:
        super().__init__(
            "state_unreadable",
            f"{path} is damaged, so it is not known which steps ran",
            "replace the instance; or check the disk, then run: bootstrap-agent clean",
        )


class Store:
    """A file that the disk refuses is kept under /run instead, and a copy there is read first."""

    def __init__(self, layout: Layout, phase: str) -> None:
        self.layout, self.phase = layout, phase
        self.directory = layout.state / "runs" / phase
        self.runtime = layout.runtime / phase
        self.journal_path = self.directory / _JOURNAL
        self.progress_path = self.runtime / "progress.json"
        self.commands = self.runtime / "commands"  # the register of those that are running
        self._anchor = Anchor(layout.state)
        self._private: dict[str, object] = {}  # should a step delete them
        self._journal_left: tuple[int, ...] = ()  # as we last left it
        self._items_written: dict[int, int] = {}  # how many of each step's finished items the journal has

    def load(self) -> Record | None:
        """Raises Unreadable for damage; and OSError if the trouble is our own, such as no file descriptor."""
        record = self._read("record", record_from_json)
        if not record and self.journal_path.exists() and not (self.directory / "record.json").exists():
            raise Unreadable(self.directory / "record.json")
        return record

    def peek(self) -> Record | None:
        """The record, for a caller that has nothing to do about damage."""
        try:
            return self.load()
        except Unreadable:
            return None

    def request(self) -> Request | None:
        try:
            return self._read("request", request_from_json)
        except Unreadable:
            return None

    def private(self, name: str) -> Any:
        """One of the run's root-only files, or None."""
        return self._read(name, lambda data: data)

    def steps(self) -> list[StepState]:
        """The journal is a list of the steps, then a line for each change. A power cut may tear the last."""
        try:
            first, *changes = self.journal_path.read_bytes().split(b"\n")[:-1]
            header = json.loads(first)
            if header["format"] != FORMAT:
                raise ValueError("unknown format")
            steps = [StepState(name, kind) for name, kind, *_ in header["steps"]]
            items_done: dict[int, list[str]] = {}
            for line in changes:
                index, change = json.loads(line)
                steps[index] = step_from_json(change)
                items_done.setdefault(index, []).extend(steps[index].items_done)
            for index, keys in items_done.items():
                if keys:  # a line may repeat those of an earlier line
                    steps[index] = steps[index]._replace(items_done=tuple(dict.fromkeys(keys)))
        except (OSError, *DAMAGE) as error:
            if is_our_trouble(error):
                raise
            raise Unreadable(self.journal_path) from error
        return steps

    def known_steps(self, record: Record) -> list[StepState]:
        """The steps, for a caller that has nothing to do about damage."""
        try:
            return self.steps() if record.planned else []
        except (Unreadable, OSError):
            return []

    def succeeded_on(self) -> str | None:
        """The instance that the run succeeded on. Kept in a file's name, which outlasts damage to any content."""
        return next((path.name.removeprefix(_WITNESS) for path in self.directory.glob(f"{_WITNESS}*")), None)

    def has_reserve(self) -> bool:
        return (self.directory / "reserve").exists()

    def is_erased(self) -> bool:
        return not (self.directory.exists() or self.layout.runtime.exists())

    def hold(self) -> None:
        """From now on, writes also reach this directory if a mount covers it: the next boot may see either."""
        self._anchor.hold()
        for name in ("config", "values"):
            if name not in self._private and (value := self._stored(name)):
                self._private[name] = value

    def save(self, record: Record) -> None:
        data = encoded({"format": FORMAT, **to_json(record, self._stored("record"))})
        try:
            self._write("record.json", data, 0o644)
        except OSError:
            self._write_runtime("record.json", data, 0o644)
            raise
        (self.runtime / "record.json").unlink(missing_ok=True)
        if record.state != RUNNING:
            self._forget_variables()

    def save_verdict(self, record: Record) -> None:
        """Unlike `save`, it leaves no copy under /run: a success counts only once it is on the disk."""
        data = encoded({"format": FORMAT, **to_json(record, self._stored("record"))})
        try:
            self._write("record.json", data, 0o644)
        except OSError:
            (self.directory / "reserve").unlink()
            self._write("record.json", data, 0o644)
        self._forget_variables()
        with contextlib.suppress(OSError):  # the markers and the signals' states need room too
            (self.runtime / "record.json").unlink(missing_ok=True)
            (self.directory / "reserve").unlink()

    def save_witness(self, instance_id: str) -> None:
        with contextlib.suppress(OSError):
            for directory in self._directories():
                (directory / f"{_WITNESS}{instance_id}").touch()

    def save_request(self, request: Request) -> None:
        self.save_private("request", to_json(request, self._stored("request")))

    def save_private(self, name: str, value: object) -> None:
        self._private[name], data = value, encoded(value)
        try:  # the disk first: after a kill in between, the copy would hide that it lacks the change
            self._write(f"{name}.json", data, 0o600)
        finally:
            if name == "request" or (self.runtime / f"{name}.json").exists():  # a signal needs it, disk or no
                self._write_runtime(f"{name}.json", data, 0o600)

    def reserve(self) -> None:
        """Set disk space aside for the verdict."""
        from agent.host.durable import make_directories

        make_directories(self.directory)
        (self.directory / "reserve").write_bytes(os.urandom(RESERVED_BYTES))  # zeros take no room if it compresses

    def start_journal(self, steps: Sequence[StepState]) -> None:
        lines = [{"format": FORMAT, "steps": [(step.name, step.kind) for step in steps]}]
        changes = [[index, to_json(step)] for index, step in enumerate(steps) if step != StepState(*step[:2])]
        self._write(_JOURNAL, b"".join(map(encoded, [*lines, *changes])), 0o644)
        self._items_written.clear()
        self._journal_left = self._journal_now()

    def mend_journal(self) -> None:
        """Drop a torn last line, as a line after it would damage the whole journal."""
        os.truncate(self.journal_path, self.journal_path.read_bytes().rindex(b"\n") + 1)
        self._journal_left = self._journal_now()

    def append_step(self, index: int, step: StepState, *, sync: bool) -> None:
        """One line, so that the cost of a step does not grow with their number. It names only newly finished items."""
        new_items = step.items_done[self._items_written.get(index, 0) :]
        line = encoded([index, to_json(step._replace(items_done=new_items))])
        for directory in self._directories():
            with open(os.open(directory / _JOURNAL, os.O_WRONLY | os.O_APPEND), "wb", buffering=0) as journal:
                if journal.write(line) != len(line):
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                if sync:
                    os.fsync(journal.fileno())
        self._items_written[index] = len(step.items_done)
        self._journal_left = self._journal_now()

    def restore(self) -> bool:
        """Bring back what a step has deleted, covered or swapped. Tells whether record and journal must follow."""
        if self._anchor.carry_over():
            self._note_boots({})
        is_intact = self._journal_now() == self._journal_left and (self.directory / "record.json").exists()
        for name, value in list(self._private.items()):
            if not (is_intact and (self.directory / f"{name}.json").exists()):
                self.save_private(name, value)
        self._anchor.hold()
        return not is_intact

    def is_outdated(self, record: Record) -> bool:
        """Whether the run went on in a boot that this copy never saw, as a disk that is now absent covered it."""
        return bool((self._boots() or {}).get(str(record.started_at), 0) > record.boots)

    def note_boot(self, record: Record) -> None:
        if self._boots() is not None:
            self._note_boots({str(record.started_at): record.boots})

    def erase(self) -> None:
        import shutil

        with contextlib.suppress(OSError):  # a journal with no record reads as damage, so it goes first
            self.journal_path.unlink()
        for folder in (self.directory, self.runtime, self.layout.step_logs(self.phase)):
            shutil.rmtree(folder, ignore_errors=True)
        self._private.clear()
        for name in ("config", "values", "inputs"):
            if os.path.exists(self.directory / f"{name}.json"):  # the disk is read-only, and it must not be believed
                self._write_runtime(f"{name}.json", encoded(None), 0o600)

    def set_aside(self) -> None:
        self._forget_variables()
        with contextlib.suppress(OSError):
            self.directory.rename(self.directory.with_name(f"{self.phase}.damaged-{time.time_ns()}"))

    def save_diagnostics(self, sections: Sequence[tuple[str, str, bool]]) -> None:
        """Each has a title, a text, and whether it is a clue. Under /run too, as the disk may be what has failed."""
        self.remember("diagnostics", sections)
        with contextlib.suppress(OSError):
            self._write("diagnostics.json", encoded(sections), 0o600)

    def diagnostics(self) -> list[tuple[str, str, bool]]:
        """Empty for all but root."""
        try:
            return self._read("diagnostics", lambda data: [(title, text, clue) for title, text, clue in data]) or []
        except Unreadable:
            return []

    def recall(self, name: str) -> Any:
        """Something learnt in this boot, or None. Losing it costs only a second look."""
        try:
            return json.loads((self.runtime / f"{name}.json").read_bytes())
        except (OSError, ValueError):
            return None

    def remember(self, name: str, value: object, mode: int = 0o600) -> None:
        self._write_runtime(f"{name}.json", encoded(value), mode)

    def _forget_variables(self) -> None:
        """They may be secrets, and no step runs after the verdict."""
        self._private.pop(EXPORTED, None)
        copies = [directory / f"{EXPORTED}.json" for directory in (*self._directories(), self.runtime)]
        for path in (*copies, self.runtime / f"{INHERITED}.json"):
            with contextlib.suppress(OSError):
                path.unlink()

    def _read(self, name: str, parse: Callable[[Any], T]) -> T | None:
        # Not as Paths: those intern their parts, and the watcher's polls would make Python enlarge that table.
        paths = [f"{self.runtime}/{name}.json", f"{self.directory}/{name}.json"]
        if covered := self._anchor.covered():  # it is kept up to date, and what covers it may be blank or stale
            paths.insert(1, f"{covered}/runs/{self.phase}/{name}.json")
        for path in paths:
            try:
                with open(path, "rb") as file:
                    return parse(json.load(file))
            except (FileNotFoundError, NotADirectoryError):
                continue
            except (OSError, *DAMAGE) as error:
                if is_our_trouble(error):
                    raise
                raise Unreadable(path) from error
        return None

    def _stored(self, name: str) -> Any:
        try:
            return self.private(name)
        except Unreadable:
            return None

    def _boots(self) -> dict[str, int] | None:
        """None unless the state has been covered. This file is under /etc, where the same mount cannot hide it."""
        try:
            return dict(json.loads(self.layout.moved_state.read_bytes()))
        except (OSError, *DAMAGE):
            return None

    def _note_boots(self, boots: dict[str, int]) -> None:
        from agent.host.durable import write_file

        with contextlib.suppress(OSError):
            write_file(self.layout.moved_state, encoded({**(self._boots() or {}), **boots}))

    def _journal_now(self) -> tuple[int, ...]:
        try:
            found = self.journal_path.stat()
        except (FileNotFoundError, NotADirectoryError):
            return ()
        return found.st_dev, found.st_ino, found.st_size

    def _directories(self) -> list[Path]:
        covered = self._anchor.covered()
        return [covered / "runs" / self.phase, self.directory] if covered else [self.directory]

    def _write(self, name: str, data: bytes, mode: int) -> None:
        from agent.host.durable import write_file

        for directory in self._directories():
            write_file(directory / name, data, mode)

    def _write_runtime(self, name: str, data: bytes, mode: int) -> None:
        from agent.host.durable import write_file

        with contextlib.suppress(OSError):
            write_file(self.runtime / name, data, mode, sync=False)


def all_records(layout: Layout) -> dict[str, Record]:
    return {phase: record for phase in PHASES if (record := Store(layout, phase).peek())}
