"""The `packages` section: one step for each manager."""

from __future__ import annotations

import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Callable

from agent.cfn.action import InitAction
from agent.cfn.downloads import fetch
from agent.cfn.values import given
from agent.host import process
from agent.host.durable import make_directories
from agent.provision import packages
from agent.provision.packages import Package
from agent.steps.action import Context

Wanted = Mapping[str, Sequence[str]]  # the versions of each name; none means any


@dataclass(frozen=True)
class Packages(InitAction):
    package: str = given()  # the manager
    wanted: Wanted = given()
    var: str = given()  # where the names that changed are kept for services, across a reboot too

    def change(self, context: Context) -> bool:
        changed = [name for name in MANAGERS[self.package](context, self.wanted) if name in self.wanted]
        context.captured[self.var] = "\n".join(changed)
        return bool(changed)


def _rpm(context: Context, wanted: Wanted) -> set[str]:
    """The names are only labels, and the versions are files."""
    make_directories(staging := context.layout.state / "staging")
    with tempfile.TemporaryDirectory(dir=staging) as folder:
        labels: dict[str, str] = {}
        for label, location in filter(all, _pairs(wanted)):
            path = location.removeprefix("file://")
            if "://" in path:
                with open(path := f"{folder}/{len(labels)}.rpm", "w+b") as file:
                    fetch(location, None, file.fileno(), context)
            labels[path] = label
        changed = packages.install(context.tools, [Package("", file=path) for path in labels], "rpm")
        name_in = ("rpm", "--query", "--nosignature", "--queryformat=%{NAME}", "--package")
        return {label for path, label in labels.items() if changed and context.tools.read(*name_in, path) in changed}


def _apt(context: Context, wanted: Wanted) -> set[str]:
    return packages.install(context.tools, _newest(wanted), "apt", refresh=False)


def _yum(context: Context, wanted: Wanted) -> set[str]:
    has_dnf = shutil.which("dnf", path=process.environment(None, {})["PATH"])
    return packages.install(context.tools, _newest(wanted), "dnf" if has_dnf else "yum")


def _zypper(context: Context, wanted: Wanted) -> set[str]:
    tools = context.tools
    missing = [p for p in _newest(wanted) if tools.ask("rpm", "--query", "-".join(filter(None, p))).status != 0]
    if missing:
        names = ("=".join(filter(None, package)) for package in missing)
        tools.change("zypper", "--non-interactive", "install", "--oldpackage", *names)
    return {package.name for package in missing}


def _python(context: Context, wanted: Wanted) -> set[str]:
    requirements = [
        version if "://" in version else "==".join(filter(None, (name, version))) for name, version in _pairs(wanted)
    ]
    context.tools.change("pip3", "install", *requirements)
    return set(wanted)


def _rubygems(context: Context, wanted: Wanted) -> set[str]:
    changed = set()
    for name, version in _pairs(wanted):
        pin = ["--version", version] if version else []
        if context.tools.ask("gem", "list", "--installed", f"^{re.escape(name)}$", *pin).status != 0:
            context.tools.change("gem", "install", "--no-document", name, *pin)
            changed.add(name)
    return changed


def _pairs(wanted: Wanted) -> list[tuple[str, str]]:
    return [(name, version) for name in wanted for version in wanted[name] or [""]]


def _newest(wanted: Wanted) -> list[Package]:
    """These managers hold one version of a package at a time."""

    def rank(version: str) -> list[tuple[int, int, str]]:
        return [
            (1, int(part), "") if part.isdigit() else (0, 0, part) for part in re.findall("[0-9]+|[A-Za-z]+", version)
        ]

    return [
        Package(name, re.sub(r"\.(x86_64|aarch64|noarch|i686)$", "", max(versions, key=rank, default="")))
        for name, versions in wanted.items()
    ]


# In the order in which they run.
MANAGERS: dict[str, Callable[[Context, Wanted], set[str]]] = {
    "rpm": _rpm,
    "apt": _apt,
    "yum": _yum,
    "zypper": _zypper,
    "python": _python,
    "rubygems": _rubygems,
}
