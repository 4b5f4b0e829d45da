"""What can be seen of cloud-init: its status, its logs and its processes."""

from __future__ import annotations

import contextlib
import json
import os
import re
import time
from pathlib import Path

from agent.errors import is_our_trouble
from agent.host import systemd
from agent.host.identity import all_processes, read_word, stat_of
from agent.host.layout import Layout
from agent.promise.cloud_init import Report, Stage, boots_in

LOG_BYTES = 16 << 20
OUTPUT_BYTES, OUTPUT_LINES = 64 << 10, 100
NEAR_SECONDS = 300  # a reboot that is further off is not part of the launch
_STAGES = ("init-local", "init", "modules-config", "modules-final")
_WORKING_COMMANDS = {"init", "modules", "--all-stages"}  # and not, say, `status --wait`


class CloudInit:
    def __init__(self, layout: Layout) -> None:
        self._root, self._has_systemd = layout.root, not layout.moved and systemd.is_running()
        self._run, self._state = layout.root / "run/cloud-init", layout.root / "var/lib/cloud"

    def has_result(self) -> bool:
        return (self._run / "result.json").exists()

    def is_at_work(self) -> bool:
        """Whether it may yet do more in this boot."""
        return not self.has_result() and (bool(self._processes()) or self._has_more_to_start())

    def is_absent(self) -> bool:
        return not (self.is_at_work() or self._stages())

    def started_us(self) -> bool:
        working, pid = self._processes(), os.getppid()
        while pid not in working and (stat := stat_of(pid)):
            pid = stat.parent
        return pid in working

    def report(self) -> Report:
        has_result = self.has_result()  # first, as it is written last
        if not (stages := self._stages()) and not self._state.exists():
            return Report()
        log = tail(self._root / "var/log/cloud-init.log", LOG_BYTES).decode("utf-8", "replace")
        boots = boots_in(log, read_word(self._state / "data/instance-id"))
        return Report(stages, has_result, (self._state / "instance/boot-finished").exists(), boots)

    def last_output(self) -> bytes:
        lines = tail(self._root / "var/log/cloud-init-output.log", OUTPUT_BYTES).splitlines(keepends=True)
        is_cut = sum(map(len, lines)) == OUTPUT_BYTES  # half of a secret could not be masked
        return b"".join(lines[is_cut:][-OUTPUT_LINES:])

    def is_reboot_near(self) -> bool:
        """By `power_state`, or by a script's `shutdown -r +1`."""
        scheduled = read_word(self._root / "run/systemd/shutdown/scheduled")
        if "MODE=reboot" in scheduled and (at := re.search(r"USEC=(\d+)", scheduled)):
            return int(at[1]) / 1e6 - time.time() <= NEAR_SECONDS
        boots = self.report().boots
        delay = re.match(r"shutdown -r (now|\+(\d+))", boots[-1].power_state) if boots and self.has_result() else None
        return bool(delay and int(delay[2] or 0) * 60 <= NEAR_SECONDS)

    def _stages(self) -> list[Stage]:
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
            status = json.loads(read_word(self._run / "status.json"))["v1"]
            began = {name: status[name] for name in _STAGES if status.get(name, {}).get("start") is not None}
            return [Stage(name, one["finished"] is not None, one["errors"]) for name, one in began.items()]
        return []

    def _processes(self) -> list[int]:
        return [pid for pid, argv in commands_named("cloud-init", self._root) if _WORKING_COMMANDS & set(argv)]

    def _has_more_to_start(self) -> bool:
        """Between two stages there may be no process."""
        if not self._has_systemd:
            return any(stage.has_finished for stage in self._stages()[-1:])
        final, main = (_properties(unit) for unit in ("cloud-final.service", "cloud-init-main.service"))
        if not (final and main):  # unknown is asked again
            return True
        if not self._stages() and _properties("basic.target").get("Job"):  # even with it turned off, no step is due yet
            return True
        # From 24.3 it is one process. Once that is gone, cloud-final would wait for it for ever.
        is_gone = main["LoadState"] == "loaded" and not main["Job"] and main["ActiveState"] != "active"
        return bool(final["Job"]) and not is_gone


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


def _properties(unit: str) -> dict[str, str]:
    shown = systemd.systemctl("show", "--all", "--property=LoadState,ActiveState,Job", unit, seconds=5)
    found = dict(re.findall(r"(?m)^(\w+)=(.*)$", shown.stdout))
    return {"Job": "", **found} if "ActiveState" in found else {}
