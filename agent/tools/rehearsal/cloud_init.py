"""Plays cloud-init's part. It runs nothing, but writes the records from which the agent judges how userdata went."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from pathlib import Path

from agent.host.cloud_init import CloudInit
from agent.host.durable import write_file
from agent.host.layout import Layout
from agent.tools.preflight.checks import Preflight
from agent.tools.preflight.command_lists import LIST_OF_MODULE, modules_left_out, wrong_items
from agent.tools.preflight.programs import BOOTHOOKS, COMMAND_LISTS, Program, programs_of
from agent.userdata.cloud_config import MODULE_LISTS, kept_lists, listed_modules, valid_cloud_configs
from agent.userdata.parts import CLOUD_CONFIG, TEMPLATE

# The agent would search this machine for the work of any other key, such as `mounts`.
PLAYED_KEYS = (*COMMAND_LISTS, *MODULE_LISTS)


class PlayedCloudInit:
    """Each script that can be started exits 0, unless `fails` has the last one fail."""

    def __init__(self, preflight: Preflight, *, fails: bool) -> None:
        self._preflight = preflight
        self._file = preflight.userdata.name
        self._parts = preflight.parts
        self._fails = fails
        self._broken_lists = [key for key in COMMAND_LISTS if any(wrong_items(self._file, self._parts, key))]
        self._programs = [program for program in programs_of(self._file, self._parts) if self._is_due(program)]
        self.started_programs = [program for program in self._programs if _can_start(program)]

    def begin(self, layout: Layout) -> None:
        """Leave things as they are between two of cloud-init's stages, so that the agent waits for more."""
        instance = CloudInit(layout).instance_directory
        _write(layout.root / "run/cloud-init/.instance-id", b"rehearsal")
        _write(layout.root / "etc/cloud/cloud.cfg", json.dumps(_stock_module_lists()).encode())
        _write(instance / "user-data.txt", self._preflight.userdata.data)
        _write(instance / "cloud-config.txt", json.dumps(self._played_config()).encode())
        _write(instance / "sem/consume_data", b"")
        _write_status(layout, {"init": _stage([], [])})

    def finish(self, layout: Layout) -> None:
        stages = {
            "init": _stage([], list(self._warnings())),
            "modules-final": _stage(list(self._errors()), []),
        }
        _write_status(layout, stages)
        _write(CloudInit(layout).instance_directory / "boot-finished", b"")
        _write(layout.root / "run/cloud-init/result.json", b"{}")

    def _is_due(self, program: Program) -> bool:
        is_broken = program.is_list and program.name in self._broken_lists
        return not is_broken and not any(modules_left_out(self._file, self._parts, program))

    def _played_config(self) -> dict[str, object]:
        """Return the merged cloud-config. Of a list of commands, the agent asks only whether there is one."""
        played: dict[str, object] = {}
        for key in PLAYED_KEYS:
            for _, config in valid_cloud_configs(kept_lists(self._parts, key)):
                if key in MODULE_LISTS:
                    played[key] = list(listed_modules(config[key]))
                else:
                    played[key] = bool(config[key])
        return played

    def _failed_programs(self) -> list[Program]:
        failed = [program for program in self._programs if not _can_start(program)]
        if self._fails:
            failed += self.started_programs[-1:]
        return failed

    def _errors(self) -> Iterator[str]:
        """Yield each error in cloud-init's own form: the text of a tuple, with the module's name and its exception."""
        for key in self._broken_lists:
            yield str((key, TypeError("Unable to shellify an item that is neither text nor a list")))
        for program in self._failed_programs():
            if program.module == "bootcmd":
                yield str((program.module, RuntimeError("Exit code: 1")))
            elif program.module != BOOTHOOKS:
                yield str((program.module, RuntimeError(f"Runparts: 1 failures ({program.name}) in 1 attempted")))

    def _warnings(self) -> Iterator[str]:
        for part in self._parts:
            if part.type == TEMPLATE and not part.data:  # It was emptied, as it is not valid Jinja.
                yield f"Ignoring jinja template for {part.name}: it has a syntax error"
        for part in self._preflight.userdata.parts:
            if part.unreadable_character and part.type == CLOUD_CONFIG:
                yield f"Failed at merging in cloud config part from {part.name}"
            elif part.unreadable_character:
                yield "Failed calling handler ShellScriptPartHandler"
        for program in self._failed_programs():
            if program.module == BOOTHOOKS:
                yield f"Boothooks script /var/lib/cloud/instance/boothooks/{program.name} execution error"


def _can_start(program: Program) -> bool:
    """Whether a boothook needs a #! line depends on the image, so it is given the benefit of the doubt."""
    if program.first_line_fault:
        return False
    return program.module == BOOTHOOKS or program.source.text.startswith("#!") or program.begins_with_placeholder


def _stock_module_lists() -> dict[str, list[str]]:
    lists: dict[str, list[str]] = {key: [] for key in MODULE_LISTS}
    for module, key in LIST_OF_MODULE.items():
        lists[key].append(module)
    return lists


def _stage(errors: list[str], warnings: list[str]) -> dict[str, object]:
    now = time.time()
    return {"start": now, "finished": now, "errors": errors, "recoverable_errors": {"WARNING": warnings}}


def _write_status(layout: Layout, stages: dict[str, dict[str, object]]) -> None:
    status = {"v1": {"datasource": "DataSourceEc2", **stages}}
    _write(layout.root / "run/cloud-init/status.json", json.dumps(status).encode())


def _write(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_file(path, data, 0o600, sync=False)
