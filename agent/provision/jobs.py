"""Sees that starting a unit would wait for a job that is itself waiting for this process."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from agent.host.identity import stat_of
from agent.host.units_state import parse_show, show_command
from agent.provision.tools import Tools

# From cloud-init 24.3 these only wait for the one process that does the work of all four.
_CLOUD_INIT_MAIN = "cloud-init-main.service"
_CLOUD_INIT_STAGES = [f"cloud-{stage}.service" for stage in ("init-local", "init-network", "config", "final")]
_PULLS_IN = ("Requires", "Wants", "BindsTo")


class Job(NamedTuple):
    type: str
    state: str  # waiting or running


def properties(tools: Tools, units: Sequence[str], names: Iterable[str]) -> list[dict[str, str]]:
    """One mapping for each unit, in order."""
    if not units:
        return []
    return parse_show(tools.read(*show_command(units, names)))


def queued(tools: Tools) -> dict[str, Job]:
    rows = map(str.split, tools.read("systemctl", "list-jobs", "--no-legend", "--full").splitlines())
    return {row[1]: Job(row[2], row[3]) for row in rows if len(row) == 4 and row[0].isdigit()}


def deadlock(tools: Tools, unit: str) -> list[str]:
    """The units from this one to the one that waits for us, each ordered after the next. Empty if it can start.

    Order holds only between units that both have a job, so the path is followed through those alone.
    """
    jobs = queued(tools)
    if not (held := _waiting_for_us(tools, jobs)):
        return []
    waiting = {name for name, job in jobs.items() if job.state == "waiting" and job.type != "stop"}
    waiting |= _pulled_in(tools, unit) - jobs.keys()
    paths, seen = [[unit]], {unit}
    while paths:
        shown, longer = properties(tools, [path[-1] for path in paths], ["After"]), []
        for path, one in zip(paths, shown):
            for earlier in names_in(one.get("After", "")):
                if earlier in held:
                    return [*path, earlier]
                if earlier in waiting and earlier not in seen:
                    seen.add(earlier)
                    longer.append([*path, earlier])
        paths = longer
    return []


def _waiting_for_us(tools: Tools, jobs: dict[str, Job]) -> set[str]:
    running = [name for name, job in jobs.items() if job.state == "running" and name.endswith(".service")]
    if not running:
        return set()
    ancestors, shown = _ancestors(), properties(tools, [*running, _CLOUD_INIT_MAIN], ["MainPID", "ControlPID"])
    ours = {one["Id"] for one in shown if {one.get("MainPID"), one.get("ControlPID")} & ancestors}
    return ours.union(_CLOUD_INIT_STAGES if _CLOUD_INIT_MAIN in ours else ()).intersection(running)


def _pulled_in(tools: Tools, unit: str) -> set[str]:
    """The units that would be started along with it. What an active one wants is taken to be there."""
    found: set[str] = set()
    seen, edge = {unit, "sysinit.target", "system.slice"}, [unit]  # nearly every unit names these two
    while edge:
        shown = properties(tools, edge, ["ActiveState", "LoadState", *_PULLS_IN])
        loaded = [one for one in shown if one["LoadState"] == "loaded"]
        starting = [one for one in loaded if one["ActiveState"] != "active" or one["Id"] == unit]
        found |= {one["Id"] for one in starting}
        wanted = {name for one in starting for key in _PULLS_IN for name in names_in(one.get(key, ""))}
        edge = sorted(wanted - seen)
        seen |= wanted
    return found


def names_in(listed: str) -> list[str]:
    """systemctl quotes a name that holds a backslash."""
    return [name[1:-1].replace("\\\\", "\\") if name.startswith('"') else name for name in listed.split()]


def _ancestors() -> set[str]:
    found, pid = set(), os.getpid()
    while pid > 1 and (stat := stat_of(pid)):
        found.add(str(pid))
        pid = stat.parent
    return found
