"""What apt says that it would do, and whether it may."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Callable, NamedTuple

from agent.errors import AgentError
from agent.provision.packages.manager import CONFLICT_HINT
from agent.provision.packages.names import Package, fits

Compare = Callable[[str, str, str], bool]  # It takes a version, an operator such as <<, and another version.
_RELATION = re.compile(r"([^\s,:(]+)(?::[\w-]+)?\s*(?:\(\s*([<>=]+)\s*([^\s)]+)\s*\))?")


class Plan(NamedTuple):
    installs: list[Package]
    removes: list[str]


class Control(NamedTuple):
    """A package's own fields."""

    name: str
    version: str
    provides: str = ""
    replaces: str = ""


def parse(simulation: str) -> Plan:
    installs = re.findall(r"^Inst (\S+) (?:\[\S+\] )?\((\S+)", simulation, re.MULTILINE)
    removes = re.findall(r"^(?:Remv|Purg) ([^\s:]+)", simulation, re.MULTILINE)
    return Plan([Package(name, version) for name, version in installs], removes)


def controls_in(text: str) -> list[Control]:
    controls = []
    for paragraph in text.split("\n\n"):
        fields = dict(re.findall(r"^(\w+): *(.*)", paragraph, re.MULTILINE))
        if "Package" in fields and "Version" in fields:
            provides = fields.get("Provides", "")
            replaces = fields.get("Replaces", "")
            controls.append(Control(fields["Package"], fields["Version"], provides, replaces))
    return controls


def names_in(relations: str) -> list[str]:
    return [name for name, _, _ in _RELATION.findall(relations)]


def check_pins(plan: Plan, kept: Sequence[Package]) -> None:
    for pinned in kept:
        for new in plan.installs:
            if new.name == pinned.name and not fits(new.version, pinned.version):
                message = f"apt would move {pinned} to {new.version}, for another of these packages"
                raise AgentError("step_failed", message, "pin versions that go together")


def check_removals(
    plan: Plan, kept: Sequence[Package], present: Sequence[Control], arriving: Sequence[Control], compare: Compare
) -> None:
    """A package may go only if a new one says that it replaces it, and if all that was asked for is still there."""
    leaving = [package for package in present if package.name in plan.removes]
    staying = [package for package in present if package.name not in plan.removes]
    asked_for = {package.name.partition(":")[0] for package in kept}

    names_afterwards = set()
    for package in (*arriving, *staying):
        names_afterwards.add(package.name)
        names_afterwards.update(names_in(package.provides))

    refused = set(plan.removes)
    for old in leaving:
        lost_names = set(names_in(old.provides)) - names_afterwards
        lost_names.add(old.name)
        is_needed = bool(lost_names & asked_for)
        if not is_needed and any(_replaces(new, old, compare) for new in arriving):
            refused.discard(old.name)

    if refused:
        names = ", ".join(sorted(refused))
        raise AgentError("step_failed", f"to settle a conflict, apt would remove {names}", CONFLICT_HINT)


def _replaces(new: Control, old: Control, compare: Compare) -> bool:
    """A package is replaced by its name, or by one that it provides, as time daemons are by `time-daemon`."""
    for name, operator, version in _RELATION.findall(new.replaces):
        if name == old.name and (not operator or compare(old.version, operator, version)):
            return True
        if not operator and name in names_in(old.provides):
            return True
    return False
