"""Reads the state of systemd's units."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from agent.deadline import Deadline
from agent.errors import AgentError, Transient
from agent.host import process

ASK_SECONDS = 10
_MICROSECONDS_PER_SECOND = 1e6
_UNIT_TYPES = (".service", ".socket", ".mount", ".timer", ".path", ".target", ".automount", ".swap", ".device")


class UnitState(NamedTuple):
    """The fields are systemd's own properties."""

    Id: str = ""
    Names: str = ""
    LoadState: str = ""
    ActiveState: str = ""
    SubState: str = ""
    UnitFileState: str = ""
    WantedBy: str = ""
    Requires: str = ""
    BindsTo: str = ""
    TriggeredBy: str = ""
    Job: str = ""
    Type: str = ""
    Result: str = ""
    NRestarts: str = ""
    ExecMainStatus: str = ""
    ExecMainExitTimestampMonotonic: str = ""
    InactiveExitTimestampMonotonic: str = ""
    ActiveEnterTimestampMonotonic: str = ""
    StateChangeTimestampMonotonic: str = ""
    FragmentPath: str = ""
    DropInPaths: str = ""
    EnvironmentFiles: str = ""

    @property
    def is_enabled(self) -> bool:
        # A generated unit comes from an init script, which is enabled if a target wants it.
        if self.UnitFileState == "generated":
            return bool(self.WantedBy)
        return self.UnitFileState in ("enabled", "enabled-runtime")

    @property
    def is_up(self) -> bool:
        return self.ActiveState in ("active", "reloading", "refreshing")

    @property
    def has_failed(self) -> bool:
        return self.ActiveState == "failed" and not self.Job

    @property
    def has_restarted(self) -> bool:
        return self.NRestarts not in ("", "0")

    @property
    def is_restarting(self) -> bool:
        """Whether systemd has had to start it again, or is about to."""
        if self.SubState.startswith("auto-restart"):
            return True
        return self.has_restarted and self.ActiveState not in ("failed", "inactive")

    @property
    def is_starting(self) -> bool:
        return bool(self.Job) or self.ActiveState in ("activating", "deactivating")

    @property
    def was_never_started(self) -> bool:
        """Whether nothing has started it in this boot. A unit that waits for a socket or a timer does not count."""
        has_run = self.InactiveExitTimestampMonotonic not in ("", "0")
        return self.ActiveState == "inactive" and not (has_run or self.Job or self.TriggeredBy)

    @property
    def has_done_its_work(self) -> bool:
        """Whether it is a oneshot that has run, and has ended well."""
        has_run = self.ExecMainExitTimestampMonotonic not in ("", "0")
        return self.Type == "oneshot" and has_run and self.Result == "success" and not self.is_starting

    @property
    def seconds_up(self) -> float:
        return time.monotonic() - int(self.ActiveEnterTimestampMonotonic or 0) / _MICROSECONDS_PER_SECOND

    @property
    def how_it_ended(self) -> str:
        if self.ExecMainStatus in ("", "0"):
            return self.Result
        if self.Result in ("signal", "core-dump"):
            return f"signal {self.ExecMainStatus}"
        if self.Result == "exit-code":
            return f"exit {self.ExecMainStatus}"
        return self.Result


def unit_name(word: str) -> str:
    return word if word.endswith(_UNIT_TYPES) else f"{word}.service"


def show_command(units: Sequence[str], properties: Iterable[str], *, with_inactive: bool = True) -> list[str]:
    wanted = ",".join(dict.fromkeys(["Id", *properties]))
    command = ["systemctl", "show"]
    if with_inactive:
        # Without this, a pattern leaves out the units that are inactive.
        command.append("--all")
    return [*command, f"--property={wanted}", "--", *units]


def parse_show(shown: str) -> list[dict[str, str]]:
    """Return a mapping for each unit that `systemctl show` printed. A repeated property has its values joined."""
    units = []
    for block in shown.strip().split("\n\n"):
        properties: dict[str, str] = {}
        for line in block.splitlines():
            name, _, value = line.partition("=")
            if name in properties:
                properties[name] += f" {value}"
            else:
                properties[name] = value
        if properties:
            units.append(properties)
    return units


def unit_states(units: Sequence[str], deadline: Deadline) -> list[UnitState]:
    """A unit may be a pattern, such as *.service. Raises Transient if systemd does not answer."""
    try:
        shown = process.read(show_command(units, UnitState._fields), deadline.at_most(ASK_SECONDS))
    except (AgentError, OSError) as error:
        raise Transient("os_error", f"systemd did not answer: {error}") from error
    if shown.status != 0:
        raise Transient("os_error", f"systemd did not answer: {shown.error_line}")
    return [UnitState(**properties) for properties in parse_show(shown.stdout)]


def journal_command(match: str, count: int) -> list[str]:
    return ["journalctl", match, "--boot", f"--lines={count}", "--output=cat", "--no-pager", "--quiet"]


def journal_lines(match: str, count: int, deadline: Deadline) -> str:
    """Return this boot's last lines for a match such as --unit=NAME, or nothing if the journal cannot be read."""
    try:
        process.read(["journalctl", "--sync"], deadline.at_most(ASK_SECONDS))
        return process.read(journal_command(match, count), deadline.at_most(ASK_SECONDS)).stdout
    except (AgentError, OSError):
        return ""
