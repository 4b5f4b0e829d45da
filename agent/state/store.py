"""The files of one phase's latest run. Reading needs no root, no lock and no network. Only a `Run` writes."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Callable, TypeVar

from agent.errors import AgentError, is_resource_shortage
from agent.host.anchor import Anchor
from agent.host.durable import make_directories, write_file
from agent.host.layout import Layout
from agent.promise.phases import PHASES
from agent.promise.record import RUNNING, Record, StepState
from agent.state.formats import DAMAGE, FORMAT, encoded, record_from_json, request_from_json, to_json
from agent.state.journal import encode_change, encode_journal, parse_journal
from agent.state.request import Request

RESERVED_BYTES = 1 << 20
EXPORTED = "exported"  # This file holds the userdata's variables that a step mentions.
INHERITED = "inherited"  # This file holds all the userdata's variables, on their way to a detached runner.
PUBLIC = 0o644
ROOT_ONLY = 0o600

_RECORD = "record.json"
_JOURNAL = "steps.jsonl"
_RESERVE = "reserve"
_REPORT_ONLY = "report-only"
_WITNESS_PREFIX = "succeeded-on-"

T = TypeVar("T")
Section = tuple[str, str, bool]  # A section of the diagnostics has a title, a text, and whether it is a clue.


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
        self.layout = layout
        self.phase = phase
        self.directory = layout.state / "runs" / phase
        self.runtime = layout.runtime / phase
        self.journal_path = self.directory / _JOURNAL
        self.progress_path = self.runtime / "progress.json"
        self.commands = self.runtime / "commands"  # The commands that are running are registered here.

        self._anchor = Anchor(layout.state)
        # The private files are also kept in memory, in case a step deletes them.
        self._private: dict[str, object] = {}
        # This tells the journal as this process last wrote it from one that a step has changed or swapped.
        self._written_journal_stamp: tuple[int, ...] = ()
        # For each step, this counts the finished items that the journal already names.
        self._items_written: dict[int, int] = {}

    # These methods only read.

    def load(self) -> Record | None:
        """Raise Unreadable for damage, but OSError if the trouble is this process's, such as no file descriptor."""
        record = self._read("record", record_from_json)
        if record:
            return record

        # The record is looked for once more, as a run may have begun since it was read.
        record_path = self.directory / _RECORD
        if self.journal_path.exists() and not record_path.exists():
            raise Unreadable(record_path)
        return None

    def peek(self) -> Record | None:
        """Like `load`, but a damaged record counts as none."""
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
        """Return the JSON in one of the run's root-only files, or None if there is no such file."""
        return self._read(name, lambda data: data)

    def steps(self) -> list[StepState]:
        try:
            return parse_journal(self.journal_path.read_bytes())
        except (OSError, *DAMAGE) as error:
            if is_resource_shortage(error):
                raise
            raise Unreadable(self.journal_path) from error

    def known_steps(self, record: Record) -> list[StepState]:
        """Like `steps`, but a journal that cannot be read counts as empty."""
        if not record.planned:
            return []
        try:
            return self.steps()
        except (Unreadable, OSError):
            return []

    def diagnostics(self) -> list[Section]:
        """Only root can read these. Anyone else gets an empty list."""
        try:
            return self._read("diagnostics", _sections_from_json) or []
        except Unreadable:
            return []

    def succeeded_on(self) -> str | None:
        """Return the instance that the run succeeded on. It is in a file's name, which outlasts damage to content."""
        for path in self.directory.glob(f"{_WITNESS_PREFIX}*"):
            return path.name.removeprefix(_WITNESS_PREFIX)
        return None

    def is_report_only(self) -> bool:
        """An empty file says so, which outlasts damage to both the request and the record."""
        return os.path.exists(self.directory / _REPORT_ONLY)

    def has_reserve(self) -> bool:
        return (self.directory / _RESERVE).exists()

    def is_erased(self) -> bool:
        return not self.directory.exists() and not self.layout.runtime.exists()

    # These write the run's files.

    def save(self, record: Record) -> None:
        content = self._encode_record(record)
        try:
            self._write(_RECORD, content, PUBLIC)
        except OSError:
            self._write_runtime(_RECORD, content, PUBLIC)
            raise

        (self.runtime / _RECORD).unlink(missing_ok=True)
        if record.state != RUNNING:
            self._forget_variables()

    def save_verdict(self, record: Record) -> None:
        """Unlike `save`, this leaves no copy under /run: a success counts only once it is on the disk."""
        content = self._encode_record(record)
        reserve = self.directory / _RESERVE
        try:
            self._write(_RECORD, content, PUBLIC)
        except OSError:
            reserve.unlink()
            self._write(_RECORD, content, PUBLIC)

        self._forget_variables()
        with contextlib.suppress(OSError):
            (self.runtime / _RECORD).unlink(missing_ok=True)
            reserve.unlink()  # The markers and the signals' states need room too.

    def save_witness(self, instance_id: str) -> None:
        """Leave the empty file that `succeeded_on` reads."""
        with contextlib.suppress(OSError):
            for directory in self._directories():
                (directory / f"{_WITNESS_PREFIX}{instance_id}").touch()

    def save_request(self, request: Request) -> None:
        self.save_private("request", to_json(request, self._stored_json("request")))
        if request.flags.report_only and not self.is_report_only():
            self._write(_REPORT_ONLY, b"", PUBLIC)

    def save_private(self, name: str, value: object) -> None:
        content = encoded(value)
        self._private[name] = value

        # The disk comes first. After a kill between the two writes, a newer copy would hide that the disk is behind.
        file_name = f"{name}.json"
        try:
            self._write(file_name, content, ROOT_ONLY)
        finally:
            # The request always gets a copy, as a signal needs it even if the disk has failed.
            if name == "request" or (self.runtime / file_name).exists():
                self._write_runtime(file_name, content, ROOT_ONLY)

    def save_diagnostics(self, sections: Sequence[Section]) -> None:
        """They go under /run too, as the disk may be what has failed."""
        self.remember("diagnostics", sections)
        with contextlib.suppress(OSError):
            self._write("diagnostics.json", encoded(sections), ROOT_ONLY)

    def reserve(self) -> None:
        """Set disk space aside for the verdict."""
        make_directories(self.directory)
        # The bytes are random, as zeros would take no room on a filesystem that compresses.
        (self.directory / _RESERVE).write_bytes(os.urandom(RESERVED_BYTES))

    def start_journal(self, steps: Sequence[StepState]) -> None:
        self._write(_JOURNAL, encode_journal(steps), PUBLIC)
        self._items_written.clear()
        self._written_journal_stamp = self._journal_stamp()

    def mend_journal(self) -> None:
        """Drop a torn last line, as a line after it would damage the whole journal."""
        last_newline = self.journal_path.read_bytes().rindex(b"\n")
        os.truncate(self.journal_path, last_newline + 1)
        self._written_journal_stamp = self._journal_stamp()

    def append_step(self, index: int, step: StepState, *, sync: bool) -> None:
        """Add one line, which names only newly finished items, so that its cost does not grow with the run."""
        already_written = self._items_written.get(index, 0)
        new_items = step.items_done[already_written:]
        line = encode_change(index, step._replace(items_done=new_items))

        for directory in self._directories():
            _append(directory / _JOURNAL, line, sync=sync)

        self._items_written[index] = len(step.items_done)
        self._written_journal_stamp = self._journal_stamp()

    def erase(self) -> None:
        # A journal with no record reads as damage, so the journal goes first.
        with contextlib.suppress(OSError):
            self.journal_path.unlink()
        for folder in (self.directory, self.runtime, self.layout.step_logs(self.phase)):
            shutil.rmtree(folder, ignore_errors=True)
        self._private.clear()

        # A file that is still there is on a read-only disk. It must not be believed, so a null in /run hides it.
        for file_name in ("config.json", "values.json", "inputs.json"):
            if os.path.exists(self.directory / file_name):
                self._write_runtime(file_name, encoded(None), ROOT_ONLY)

    def set_aside(self) -> None:
        """Move damaged state out of the way, and keep it for a person to examine."""
        self._forget_variables()
        with contextlib.suppress(OSError):
            self.directory.rename(self.directory.with_name(f"{self.phase}.damaged-{time.time_ns()}"))

    # These keep notes under /run, which last for one boot.

    def recall(self, name: str) -> Any:
        """Return something learnt in this boot, or None. If a note is lost, the question is only asked again."""
        try:
            return json.loads((self.runtime / f"{name}.json").read_bytes())
        except (OSError, ValueError):
            return None

    def remember(self, name: str, value: object, mode: int = ROOT_ONLY) -> None:
        self._write_runtime(f"{name}.json", encoded(value), mode)

    # These cope with a step that deletes the state, or mounts a disk over it.

    def hold(self) -> None:
        """From now on, writes also reach this directory if a mount covers it: the next boot may see either."""
        self._anchor.hold()
        for name in ("config", "values"):
            if name in self._private:
                continue
            value = self._stored_json(name)
            if value:
                self._private[name] = value

    def restore(self) -> bool:
        """Bring back the private files that a step has deleted, covered or swapped.

        Tell whether the caller must write the record and the journal again too.
        """
        was_covered = self._anchor.carry_over()
        if was_covered:
            self._save_boot_counts({})

        is_same_journal = self._journal_stamp() == self._written_journal_stamp
        is_intact = is_same_journal and (self.directory / _RECORD).exists()
        for name, value in list(self._private.items()):
            if not is_intact or not (self.directory / f"{name}.json").exists():
                self.save_private(name, value)

        self._anchor.hold()
        return not is_intact

    def is_outdated(self, record: Record) -> bool:
        """Tell whether the run went on in a boot that this copy never saw, as a disk that is now absent covered it."""
        boot_counts = self._read_boot_counts() or {}
        return boot_counts.get(str(record.started_at), 0) > record.boots

    def note_boot(self, record: Record) -> None:
        """Count the run's boots for `is_outdated`, if a mount has ever covered the state."""
        if self._read_boot_counts() is not None:
            self._save_boot_counts({str(record.started_at): record.boots})

    def _read_boot_counts(self) -> dict[str, int] | None:
        """Return None unless the state has been covered. The file is in /etc, where the same mount cannot hide it."""
        try:
            return dict(json.loads(self.layout.moved_state.read_bytes()))
        except (OSError, *DAMAGE):
            return None

    def _save_boot_counts(self, new_counts: dict[str, int]) -> None:
        boot_counts = self._read_boot_counts() or {}
        boot_counts.update(new_counts)
        with contextlib.suppress(OSError):
            write_file(self.layout.moved_state, encoded(boot_counts))

    def _journal_stamp(self) -> tuple[int, ...]:
        try:
            status = self.journal_path.stat()
        except (FileNotFoundError, NotADirectoryError):
            return ()
        return status.st_dev, status.st_ino, status.st_size

    def _forget_variables(self) -> None:
        """Delete the userdata's variables. They may be secrets, and no step runs after the verdict."""
        self._private.pop(EXPORTED, None)

        paths = [directory / f"{EXPORTED}.json" for directory in self._directories()]
        paths.append(self.runtime / f"{EXPORTED}.json")
        paths.append(self.runtime / f"{INHERITED}.json")
        for path in paths:
            with contextlib.suppress(OSError):
                path.unlink()

    def _encode_record(self, record: Record) -> bytes:
        fields = to_json(record, self._stored_json("record"))
        return encoded({"format": FORMAT, **fields})

    def _stored_json(self, name: str) -> Any:
        try:
            return self.private(name)
        except Unreadable:
            return None

    def _read(self, name: str, parse: Callable[[Any], T]) -> T | None:
        for path in self._paths_to_read(name):
            try:
                with open(path, "rb") as file:
                    return parse(json.load(file))
            except (FileNotFoundError, NotADirectoryError):
                continue
            except (OSError, *DAMAGE) as error:
                if is_resource_shortage(error):
                    raise
                raise Unreadable(path) from error
        return None

    def _paths_to_read(self, name: str) -> list[str]:
        """List the places where a file may be, with the most trusted first."""
        # These are strings, as a Path interns its parts, and the watcher's polls would make Python enlarge that table.
        paths = [f"{self.runtime}/{name}.json"]

        # A directory that a mount has covered is kept up to date, whereas the mounted one may be blank or stale.
        covered = self._anchor.covered()
        if covered:
            paths.append(f"{covered}/runs/{self.phase}/{name}.json")

        paths.append(f"{self.directory}/{name}.json")
        return paths

    def _directories(self) -> list[Path]:
        """List the directories that each durable write must reach."""
        covered = self._anchor.covered()
        if covered:
            return [covered / "runs" / self.phase, self.directory]
        return [self.directory]

    def _write(self, file_name: str, content: bytes, mode: int) -> None:
        for directory in self._directories():
            write_file(directory / file_name, content, mode)

    def _write_runtime(self, file_name: str, content: bytes, mode: int) -> None:
        with contextlib.suppress(OSError):
            write_file(self.runtime / file_name, content, mode, sync=False)


def all_records(layout: Layout) -> dict[str, Record]:
    """Return the record of each phase that has one that can be read."""
    records = {}
    for phase in PHASES:
        record = Store(layout, phase).peek()
        if record:
            records[phase] = record
    return records


def _append(path: Path, line: bytes, *, sync: bool) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
    with open(descriptor, "wb", buffering=0) as file:
        written = file.write(line)
        if written != len(line):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if sync:
            os.fsync(descriptor)


def _sections_from_json(data: Any) -> list[Section]:
    return [(title, text, is_clue) for title, text, is_clue in data]
