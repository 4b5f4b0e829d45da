"""Sees that starting a unit would wait for a job that is itself waiting for this process."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from agent.host.identity import ancestors
from agent.host.units_state import parse_show, show_command
from agent.provision.tools import Tools

# From cloud-init 24.3, the four stages only wait for the one process that does the work of all.
_CLOUD_INIT_MAIN = "cloud-init-main.service"
_CLOUD_INIT_STAGES = [f"cloud-{stage}.service" for stage in ("init-local", "init-network", "config", "final")]
_PULLS_IN = ("Requires", "Wants", "BindsTo")
# Nearly every unit names these two, so they are not followed.
_ALWAYS_THERE = ("sysinit.target", "system.slice")


class Job(NamedTuple):
    type: str
    state: str  # It is "waiting" or "running".


def properties(tools: Tools, units: Sequence[str], names: Iterable[str]) -> list[dict[str, str]]:
    """Return one mapping for each unit, in order."""
    if not units:
        return []
    return parse_show(tools.read(*show_command(units, names)))


def queued(tools: Tools) -> dict[str, Job]:
    """Return systemd's jobs, by the name of their unit."""
    jobs = {}
    for line in tools.read("systemctl", "list-jobs", "--no-legend", "--full").splitlines():
        columns = line.split()
        if len(columns) == 4 and columns[0].isdigit():
            _, unit, job_type, state = columns
            jobs[unit] = Job(job_type, state)
    return jobs


def deadlock(tools: Tools, unit: str) -> list[str]:
    """List the units from this one to one that waits for us, each ordered after the next. Empty means it can start.

    Order holds only between units that both have a job, so the path is followed through those alone.
    """
    jobs = queued(tools)
    blocked_by_us = _waiting_for_us(tools, jobs)
    if not blocked_by_us:
        return []

    waiting = {name for name, job in jobs.items() if job.state == "waiting" and job.type != "stop"}
    waiting |= _pulled_in(tools, unit) - jobs.keys()

    # The search is breadth first, so that each level costs one call of systemctl.
    paths = [[unit]]
    seen = {unit}
    while paths:
        ends = properties(tools, [path[-1] for path in paths], ["After"])
        longer_paths = []
        for path, end in zip(paths, ends):
            for earlier in names_in(end.get("After", "")):
                if earlier in blocked_by_us:
                    return [*path, earlier]
                if earlier in waiting and earlier not in seen:
                    seen.add(earlier)
                    longer_paths.append([*path, earlier])
        paths = longer_paths
    return []


def _waiting_for_us(tools: Tools, jobs: dict[str, Job]) -> set[str]:
    """Find the services whose job cannot finish before this process does."""
    running = [name for name, job in jobs.items() if job.state == "running" and name.endswith(".service")]
    if not running:
        return set()

    own_pids = _own_pids()
    ours = set()
    for service in properties(tools, [*running, _CLOUD_INIT_MAIN], ["MainPID", "ControlPID"]):
        if service.get("MainPID") in own_pids or service.get("ControlPID") in own_pids:
            ours.add(service["Id"])
    if _CLOUD_INIT_MAIN in ours:
        ours.update(_CLOUD_INIT_STAGES)
    return ours.intersection(running)


def _pulled_in(tools: Tools, unit: str) -> set[str]:
    """Find the units that would be started along with this one. What an active one wants is taken to be there."""
    starting = set()
    seen = {unit, *_ALWAYS_THERE}
    to_visit = [unit]
    while to_visit:
        wanted = set()
        for shown in properties(tools, to_visit, ["ActiveState", "LoadState", *_PULLS_IN]):
            if shown["LoadState"] != "loaded":
                continue
            if shown["ActiveState"] == "active" and shown["Id"] != unit:
                continue
            starting.add(shown["Id"])
            for dependency in _PULLS_IN:
                wanted.update(names_in(shown.get(dependency, "")))
        to_visit = sorted(wanted - seen)
        seen |= wanted
    return starting


def names_in(listed: str) -> list[str]:
    """Split a list that systemctl shows. It quotes a name that holds a backslash."""
    names = []
    for name in listed.split():
        if name.startswith('"'):
            name = name[1:-1].replace("\\\\", "\\")
        names.append(name)
    return names


def _own_pids() -> set[str]:
    """Return the pids of this process and of those above it, as systemctl would show them."""
    pids = {os.getpid(), *ancestors()}
    return {str(pid) for pid in pids}
