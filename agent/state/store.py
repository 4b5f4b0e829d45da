"""Reads a run's stored state. Needs no root, no lock and no network."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from agent.errors import AgentError
from agent.host.identity import firmware_id
from agent.host.layout import Layout
from agent.state.record import (
    DAMAGE,
    FORMAT,
    PHASES,
    SUCCEEDED,
    Record,
    StepState,
    record_from_json,
    step_from_json,
)

WITNESS = "succeeded-on-"


class Unreadable(AgentError):
    def __init__(self, path: Path) -> None:
        super().__init__(
            "state_unreadable",
            f"{path} is damaged, so it is not known which steps ran",
            "replace the instance; or check the disk, then run: bootstrap-agent clean",
        )


class Store:
    """One phase's latest run."""

    def __init__(self, layout: Layout, phase: str) -> None:
        self.layout, self.phase = layout, phase
        self.directory = layout.state / "runs" / phase
        self.runtime = layout.runtime / phase
        self.record_path = self.directory / "record.json"
        self.spill_path = self.runtime / "record.json"  # exists only while the disk refuses writes
        self.journal_path = self.directory / "steps.jsonl"
        self.progress_path = self.runtime / "progress.json"
        self.lock_path = layout.runtime / f"{phase}.lock"

    def load(self) -> Record | None:
        for path in (self.spill_path, self.record_path):
            try:
                return record_from_json(json.loads(path.read_bytes()))
            except (FileNotFoundError, NotADirectoryError):
                continue
            except (OSError, *DAMAGE) as error:
                raise Unreadable(path) from error
        if self.journal_path.exists() and not self.record_path.exists():
            raise Unreadable(self.record_path)
        return None

    def has_begun(self) -> bool:
        return any(path.exists() for path in (self.record_path, self.spill_path, self.journal_path))

    def peek(self) -> Record | None:
        """The record, for a caller that has nothing to do about damage."""
        try:
            return self.load()
        except Unreadable:
            return None

    def steps(self) -> list[StepState]:
        """The journal is a list of the steps, then a line for each change. A power cut may tear the last."""
        try:
            first, *changes = self.journal_path.read_bytes().split(b"\n")[:-1]
            header = json.loads(first)
            if header["format"] != FORMAT:
                raise ValueError("unknown format")
            steps = [StepState(name, kind) for name, kind in header["steps"]]
            for line in changes:
                index, change = json.loads(line)
                steps[index] = step_from_json(change)
        except (OSError, *DAMAGE) as error:
            raise Unreadable(self.journal_path) from error
        return steps

    def known_steps(self) -> list[StepState]:
        """The steps, for a caller that has nothing to do about damage."""
        try:
            return self.steps()
        except Unreadable:
            return []

    def succeeded_on(self) -> str | None:
        """The instance that the run succeeded on. Kept in a file's name, which outlasts damage to any content."""
        return next((path.name.removeprefix(WITNESS) for path in self.directory.glob(f"{WITNESS}*")), None)

    def private(self, name: str) -> Any:
        """One of the run's root-only files, or None. The copy in memory is read first: it needs no disk."""
        # Not as Paths: those intern their parts, and the watcher's polls would make Python enlarge that table.
        for path in (f"{self.runtime}/{name}.json", f"{self.directory}/{name}.json"):
            try:
                with open(path, "rb") as file:
                    return json.load(file)
            except (FileNotFoundError, NotADirectoryError):
                continue
            except (OSError, *DAMAGE) as error:
                raise Unreadable(Path(path)) from error
        return None


def all_records(layout: Layout) -> dict[str, Record]:
    return {phase: record for phase in PHASES if (record := Store(layout, phase).peek())}


def is_foreign(record: Record, layout: Layout, instance_id: str = "") -> bool:
    """Whether another instance stored this. Not knowing is not a yes."""
    # A success with no instance id was had with IMDS turned off, as an image builder might.
    if instance_id and (record.instance_id or record.state == SUCCEEDED):
        return instance_id != record.instance_id
    firmware = firmware_id(layout)
    return bool(firmware) and firmware not in (record.firmware_id, record.instance_id)
