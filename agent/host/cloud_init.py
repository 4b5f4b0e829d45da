"""What can be seen of cloud-init while it works: its status, its processes and its units."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from agent.deadline import Deadline
from agent.errors import Transient, is_our_trouble
from agent.host import systemd
from agent.host.identity import all_processes, ancestors, read_word
from agent.host.layout import Layout
from agent.host.units_state import unit_states

OUTPUT_BYTES, OUTPUT_LINES = 64 << 10, 100
_STAGES = ("init-local", "init", "modules-config", "modules-final")
_WORKING_COMMANDS = {"init", "modules", "--all-stages"}  # and not, say, `status --wait`


class Stage(NamedTuple):
    """One of this boot's, from cloud-init's status."""

    name: str
    has_finished: bool
    errors: Sequence[str] = ()
    warnings: Sequence[str] = ()  # Kept from release 23.4, whatever the level of its log.

    @property
    def was_stopped(self) -> bool:
        """Newer releases store a signal that ended the stage as this error."""
        return any(error.startswith("sys.exit(") for error in self.errors)


class CloudInit:
    def __init__(self, layout: Layout) -> None:
        self.root = layout.root
        self.state_directory = layout.root / "var/lib/cloud"
        self.instance_directory = self.state_directory / "instance"
        self.output_log = layout.root / "var/log/cloud-init-output.log"
        self._run_directory = layout.root / "run/cloud-init"
        self._has_systemd = not layout.moved and systemd.is_running()

    def has_result(self) -> bool:
        return (self._run_directory / "result.json").exists()

    def is_at_work(self) -> bool:
        """Whether it may yet do more in this boot."""
        return not self.has_result() and (bool(self.processes()) or self._has_more_to_start())

    def is_absent(self) -> bool:
        return not (self.is_at_work() or self.stages())

    def knows_the_instance(self) -> bool:
        return (self._run_directory / ".instance-id").exists()

    def started_us(self) -> bool:
        return not set(self.processes()).isdisjoint(ancestors())

    def processes(self) -> list[int]:
        return [pid for pid, argv in commands_named("cloud-init", self.root) if _WORKING_COMMANDS & set(argv)]

    def stages(self) -> list[Stage]:
        """Those that have begun."""
        status = self._status()
        stages = []
        for name in _STAGES:
            fields = status.get(name)
            if isinstance(fields, dict) and fields.get("start") is not None:
                stages.append(_stage(name, fields))
        return stages

    def datasource(self) -> str:
        return str(self._status().get("datasource") or "")

    def first_active_at(self) -> float:
        """In this boot, by the wall clock. Files of its own are the witness, as a clock that was set shifts both."""
        times = []
        for path in self._run_directory.iterdir():
            with contextlib.suppress(FileNotFoundError):
                times.append(path.lstat().st_mtime)
        return min(times, default=0)

    def last_output(self) -> bytes:
        lines = tail(self.output_log, OUTPUT_BYTES).splitlines(keepends=True)
        is_cut = sum(map(len, lines)) == OUTPUT_BYTES  # half of a secret could not be masked
        return b"".join(lines[is_cut:][-OUTPUT_LINES:])

    def _status(self) -> dict[str, Any]:
        with contextlib.suppress(ValueError, LookupError, TypeError):
            return dict(json.loads(read_word(self._run_directory / "status.json"))["v1"])
        return {}

    def _has_more_to_start(self) -> bool:
        """Between two stages there may be no process."""
        if not self._has_systemd:
            return any(stage.has_finished for stage in self.stages()[-1:])
        try:
            names = ("cloud-final.service", "cloud-init-main.service", "basic.target")
            final, main, basic = unit_states(names, Deadline())
        except Transient:  # Unknown is asked again.
            return True
        if basic.Job and not self.stages():  # Even with cloud-init turned off, no step is due yet.
            return True
        # From 24.3 it is one process. Once that is gone, cloud-final would wait for it for ever.
        is_gone = main.LoadState == "loaded" and not main.Job and main.ActiveState != "active"
        return bool(final.Job) and not is_gone


def _stage(name: str, fields: dict[str, Any]) -> Stage:
    recoverable = fields.get("recoverable_errors") or {}
    warnings = [*recoverable.get("WARNING", ()), *recoverable.get("ERROR", ())]
    return Stage(name, fields.get("finished") is not None, fields.get("errors") or (), warnings)


def commands_named(name: str, root: Path) -> list[tuple[int, list[str]]]:
    """The live processes of a script that is installed under that root, each with its arguments."""
    found = []
    for pid, stat in all_processes().items():
        with contextlib.suppress(ProcessLookupError):
            if stat.state not in "ZX" and read_word(f"/proc/{pid}/comm") == name:
                argv = read_word(f"/proc/{pid}/cmdline").split("\0")
                if any(Path(word).name == name and Path(word).is_relative_to(root) for word in argv):
                    found.append((pid, argv))
    return found


def tail(path: Path, size: int) -> bytes:
    try:
        with open(path, "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - size))
            return file.read(size)
    except OSError as error:
        if is_our_trouble(error):  # that says nothing of the file
            raise
        return b""
