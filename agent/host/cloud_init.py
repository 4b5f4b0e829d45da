"""What can be seen of cloud-init while it works: its status, its processes and its units."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from agent.deadline import Deadline
from agent.errors import Transient, is_resource_shortage
from agent.host import systemd
from agent.host.identity import all_processes, ancestors, read_stripped
from agent.host.layout import Layout
from agent.host.units_state import unit_states

OUTPUT_BYTES = 64 << 10
OUTPUT_LINES = 100
_STAGES = ("init-local", "init", "modules-config", "modules-final")
# A cloud-init process with none of these arguments, such as `cloud-init status --wait`, does no work.
_WORKING_COMMANDS = {"init", "modules", "--all-stages"}


class Stage(NamedTuple):
    """One stage of this boot, as cloud-init's status describes it."""

    name: str
    has_finished: bool
    errors: Sequence[str] = ()
    warnings: Sequence[str] = ()  # cloud-init keeps these from release 23.4, whatever the level of its log.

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
        """Return whether cloud-init may yet do more in this boot."""
        if self.has_result():
            return False
        if self.processes():
            return True
        return self._has_more_to_start()

    def is_absent(self) -> bool:
        return not self.is_at_work() and not self.stages()

    def knows_the_instance(self) -> bool:
        return (self._run_directory / ".instance-id").exists()

    def started_us(self) -> bool:
        return not set(self.processes()).isdisjoint(ancestors())

    def processes(self) -> list[int]:
        commands = commands_named("cloud-init", self.root)
        return [pid for pid, argv in commands if _WORKING_COMMANDS.intersection(argv)]

    def stages(self) -> list[Stage]:
        """Return the stages that have begun."""
        status = self._status()
        stages = []
        for name in _STAGES:
            fields = status.get(name)
            if isinstance(fields, dict) and fields.get("start") is not None:
                stages.append(_parse_stage(name, fields))
        return stages

    def datasource(self) -> str:
        return str(self._status().get("datasource") or "")

    def first_active_at(self) -> float:
        """Return when cloud-init began in this boot, by the wall clock.

        The time is that of its oldest file, so a clock that was set shifts it along with the times of other files.
        """
        times = []
        for path in self._run_directory.iterdir():
            with contextlib.suppress(FileNotFoundError):
                times.append(path.lstat().st_mtime)
        return min(times, default=0)

    def last_output(self) -> bytes:
        lines = tail(self.output_log, OUTPUT_BYTES).splitlines(keepends=True)
        is_cut = sum(len(line) for line in lines) == OUTPUT_BYTES
        if is_cut:
            # The first line may begin with half of a secret, which could not be masked.
            lines = lines[1:]
        return b"".join(lines[-OUTPUT_LINES:])

    def _status(self) -> dict[str, Any]:
        try:
            document = json.loads(read_stripped(self._run_directory / "status.json"))
            return dict(document["v1"])
        except (ValueError, LookupError, TypeError):
            return {}

    def _has_more_to_start(self) -> bool:
        """Return whether another stage is to come. Between two stages, cloud-init may have no process."""
        if not self._has_systemd:
            stages = self.stages()
            return bool(stages) and stages[-1].has_finished

        names = ("cloud-final.service", "cloud-init-main.service", "basic.target")
        try:
            final, main, basic = unit_states(names, Deadline())
        except Transient:
            # The answer is unknown, and this makes the caller ask again.
            return True

        # This early in a boot no step is due yet, even with cloud-init turned off.
        if basic.Job and not self.stages():
            return True

        # From 24.3, cloud-init is one process. Once that is gone, cloud-final would wait for it for ever.
        is_gone = main.LoadState == "loaded" and not main.Job and main.ActiveState != "active"
        return bool(final.Job) and not is_gone


def _parse_stage(name: str, fields: dict[str, Any]) -> Stage:
    recoverable = fields.get("recoverable_errors") or {}
    return Stage(
        name=name,
        has_finished=fields.get("finished") is not None,
        errors=fields.get("errors") or (),
        warnings=[*recoverable.get("WARNING", ()), *recoverable.get("ERROR", ())],
    )


def commands_named(name: str, root: Path) -> list[tuple[int, list[str]]]:
    """Return the pid and the arguments of each live process of a script that is installed under that root."""
    commands = []
    for pid, stat in all_processes().items():
        with contextlib.suppress(ProcessLookupError):
            if stat.has_ended or read_stripped(f"/proc/{pid}/comm") != name:
                continue
            argv = read_stripped(f"/proc/{pid}/cmdline").split("\0")
            paths = [Path(argument) for argument in argv]
            if any(path.name == name and path.is_relative_to(root) for path in paths):
                commands.append((pid, argv))
    return commands


def tail(path: Path, size: int) -> bytes:
    """Return the last bytes of a file, or nothing if the file cannot be read."""
    try:
        with open(path, "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - size))
            return file.read(size)
    except OSError as error:
        # A lack of memory or of descriptors says nothing about the file.
        if is_resource_shortage(error):
            raise
        return b""
