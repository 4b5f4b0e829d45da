"""Follows the scripts that cloud-init runs, by its processes. It keeps no record of them that says which ran when."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

from agent.host.cloud_init import CloudInit, tail
from agent.host.identity import ProcessId, all_processes, read_stripped
from agent.userdata.parts import LARGEST_USERDATA

MOST_PROGRAMS = 4


class RunningScript(NamedTuple):
    path: Path
    process: ProcessId

    @property
    def module(self) -> str:
        folder = self.path.parent.name
        return "scripts_user" if folder == "scripts" else f"scripts_{folder}".replace("-", "_")


class Span(NamedTuple):
    """A part of cloud-init's output log that was written no later than while one script ran."""

    start: int
    end: int


class ScriptTracker:
    def __init__(self, cloud_init: CloudInit) -> None:
        self._cloud_init = cloud_init
        self._parents: list[int] = []
        self._output_size = 0
        self.last: RunningScript | None = None
        self.spans: dict[str, Span] = {}

    @property
    def is_script_running(self) -> bool:
        return bool(self.last and self.last.process.alive())

    def find_cloud_init(self) -> bool:
        """Tells whether it has a process. This reads every process, so it is called less often than `observe`."""
        self._parents = self._cloud_init.processes()
        return bool(self._parents)

    def observe(self) -> None:
        size_before = self._output_size
        self._output_size = _size_of(self._cloud_init.output_log)  # It is read first, so no later script adds to it.
        if not self.is_script_running:
            found = self._find_script()
            if not found:
                return
            self.last = found
            self.spans[found.path.name] = Span(size_before, size_before)
        assert self.last
        name = self.last.path.name
        self.spans[name] = self.spans[name]._replace(end=self._output_size)

    def running_programs(self) -> list[str]:
        """The newest first, and by name only, as an argument may be a secret."""
        everyone = all_processes()
        parents = {self.last.process.pid} if self.last and self.is_script_running else set(self._parents)
        found: set[int] = set()
        while children := {pid for pid, stat in everyone.items() if stat.parent in parents} - found:
            found |= children
            parents = children
        if self.last and self.is_script_running:
            found.add(self.last.process.pid)  # It may have replaced itself with another program.
        newest_first = sorted(found & everyone.keys(), key=lambda pid: (int(everyone[pid].started), pid), reverse=True)
        names = dict.fromkeys(map(_name_of, newest_first))
        unhelpful = {"", "tee", "logger", "sh", self.last.path.name[:15] if self.last else ""}
        return [name for name in names if name not in unhelpful][:MOST_PROGRAMS]

    def unexecutable_scripts(self) -> list[str]:
        """cloud-init passes over a script on a noexec mount. But a script may itself have made it one."""
        directory = self._cloud_init.instance_directory / "scripts"
        scripts = scripts_in(directory)
        if self.last or not scripts or not os.statvfs(directory).f_flag & os.ST_NOEXEC:
            return []
        if any(b"noexec" in tail(script, LARGEST_USERDATA) for script in scripts):
            return []
        return [script.name for script in scripts]

    def _find_script(self) -> RunningScript | None:
        for parent in self._parents:
            for child in _read_process_file(parent, f"task/{parent}/children").split():
                argv = _read_process_file(int(child), "cmdline").split("\0")
                for word in argv:
                    path = Path(word)
                    if path.is_relative_to(self._cloud_init.state_directory) and "scripts" in path.parts:
                        return RunningScript(path, ProcessId.of(int(child)))
        return None


def scripts_in(directory: Path) -> list[Path]:
    """In the order in which cloud-init runs them."""
    return sorted(path for path in directory.glob("*") if path.is_file())


def _name_of(pid: int) -> str:
    return _read_process_file(pid, "comm")


def _read_process_file(pid: int, name: str) -> str:
    with contextlib.suppress(ProcessLookupError):
        return read_stripped(f"/proc/{pid}/{name}")
    return ""


def _size_of(path: Path) -> int:
    with contextlib.suppress(OSError):
        return path.stat().st_size
    return 0
