"""The `packages` section: one step for each manager."""

from __future__ import annotations

import fnmatch
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Callable

from agent.cfn.action import InitAction
from agent.cfn.downloads import fetch
from agent.cfn.values import given
from agent.errors import Transient
from agent.host import process
from agent.host.durable import make_directories
from agent.provision import packages
from agent.provision.packages import Package
from agent.provision.tools import Tools, complaint
from agent.steps.action import Context, failure

_ARCHITECTURES = "x86_64|aarch64|noarch|i686"
Wanted = Mapping[str, Sequence[str]]  # the versions of each name; none means any


@dataclass(frozen=True)
class Packages(InitAction):
    package: str = given()  # the manager
    wanted: Wanted = given()
    var: str = given()  # where the keys that changed are kept for services, across a reboot too

    def change(self, context: Context) -> bool:
        changed = sorted(MANAGERS[self.package](context, self.wanted))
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
        return {labels[path] for path in context.tools.patiently(lambda: _upgrade_rpms(context.tools, list(labels)))}


def _upgrade_rpms(tools: Tools, paths: list[str]) -> list[str]:
    """Returns those that were not installed. rpm itself refuses one that is older than what is."""
    if not (missing := [path for path in paths if not _has_rpm(tools, path)]):
        return []
    status, said = tools.attempt("rpm", "--upgrade", "--nosignature", "--", *missing)
    if status == 0:
        return missing
    if "transaction lock" in said and "Permission denied" not in said:
        raise Transient("step_failed", complaint("rpm", status, said), "another program is installing packages")
    if "is newer than" in said:
        hint = "name a newer file; to go back, use a command: rpm --upgrade --oldpackage FILE"
        raise failure(complaint("rpm", status, said, "is newer than"), hint)
    raise failure(complaint("rpm", status, said, "is needed by|conflicts with"), "the step's log has all that it said")


def _has_rpm(tools: Tools, path: str) -> bool:
    if not os.path.isfile(path):
        raise failure(f"there is no file {path}", "give a URL, or the path of a file that is there by then")
    shape = "--queryformat=%{NAME}-%{VERSION}-%{RELEASE}.%{ARCH}"
    release = tools.read("rpm", "--query", "--nosignature", shape, "--package", path).strip()
    return tools.ask("rpm", "--query", release).status == 0


def _apt(context: Context, wanted: Wanted) -> set[str]:
    return _install(context.tools, wanted, "apt", refresh=False)


def _yum(context: Context, wanted: Wanted) -> set[str]:
    has_dnf = shutil.which("dnf", path=process.environment(None, {})["PATH"])
    return _install(context.tools, wanted, "dnf" if has_dnf else "yum", refresh=True)


def _install(tools: Tools, wanted: Wanted, manager: str, *, refresh: bool) -> set[str]:
    """A key may be a name that a package only provides, as php8.2 does `php` on Amazon Linux 2023."""
    changed = packages.install(tools, _newest(wanted), manager, refresh=refresh)
    keys = keys_of(changed, wanted)
    others = wanted.keys() - keys if changed else ()
    return keys | {key for key in others if changed & packages.providers(tools, key, manager)}


def keys_of(changed: Collection[str], keys: Collection[str]) -> set[str]:
    """The keys that stand for these packages. A key may be a pattern, or go on with a version or an architecture."""
    suffix = rf"(-[0-9*].*|\.({_ARCHITECTURES})|[:=/].+)?"
    return {
        key
        for key in keys
        for name in changed
        # What is in a group is not known here, and a needless restart is the lesser harm.
        if key.startswith("@") or re.fullmatch(re.escape(name) + suffix, key) or fnmatch.fnmatchcase(name, key)
    }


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
        Package(name, re.sub(rf"\.({_ARCHITECTURES})$", "", max(versions, key=rank, default="")))
        for name, versions in wanted.items()
    ]


# In the order in which they run. Each returns the keys whose packages it changed.
MANAGERS: dict[str, Callable[[Context, Wanted], set[str]]] = {
    "rpm": _rpm,
    "apt": _apt,
    "yum": _yum,
    "zypper": _zypper,
    "python": _python,
    "rubygems": _rubygems,
}
