"""Installs the `packages` section, in one step for each package manager."""

from __future__ import annotations

import fnmatch
import os
import re
import tempfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Callable

from agent.cfn.action import InitAction, has_program
from agent.cfn.downloads import fetch
from agent.cfn.values import derived
from agent.errors import Transient
from agent.host.durable import make_directories
from agent.provision import packages
from agent.provision.packages import Package
from agent.provision.tools import Tools, complaint
from agent.steps.action import Context, failure

_ARCHITECTURES = "x86_64|aarch64|noarch|i686"
# In a template's key, a package's name may be followed by a version, an architecture or a release.
_KEY_SUFFIX = rf"(-[0-9*].*|\.({_ARCHITECTURES})|[:=/].+)?"

# This maps each of the template's keys to its versions. No versions means any.
Wanted = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class Packages(InitAction):
    package: str = derived()  # This is the manager. The first option of a step must be named for its kind.
    wanted: Wanted = derived()
    var: str = derived()  # This var keeps the keys that changed, for services, across a reboot too.

    def change(self, context: Context) -> bool:
        install = MANAGERS[self.package]
        changed_keys = sorted(install(context, self.wanted))
        context.captured[self.var] = "\n".join(changed_keys)
        return bool(changed_keys)


def keys_of(changed: Collection[str], keys: Collection[str]) -> set[str]:
    """Return the template's keys that stand for any of the changed packages."""
    return {key for key in keys if any(_stands_for(key, name) for name in changed)}


def _stands_for(key: str, package_name: str) -> bool:
    # What is in a group is not known here, and a needless restart is the lesser harm.
    if key.startswith("@"):
        return True
    if re.fullmatch(re.escape(package_name) + _KEY_SUFFIX, key):
        return True
    return fnmatch.fnmatchcase(package_name, key)


def _install_rpm(context: Context, wanted: Wanted) -> set[str]:
    """For rpm the keys are only labels, and the versions are paths or URLs of files."""
    staging = context.layout.state / "staging"
    make_directories(staging)

    with tempfile.TemporaryDirectory(dir=staging) as folder:
        labels_by_path: dict[str, str] = {}
        for label, location in _each_version(wanted):
            if not label or not location:
                continue
            path = location.removeprefix("file://")
            if "://" in path:
                path = f"{folder}/{len(labels_by_path)}.rpm"
                with open(path, "w+b") as file:
                    fetch(location, None, file.fileno(), context)
            labels_by_path[path] = label

        tools = context.tools
        installed = tools.patiently(lambda: _upgrade_rpms(tools, list(labels_by_path)))
    return {labels_by_path[path] for path in installed}


def _upgrade_rpms(tools: Tools, paths: list[str]) -> list[str]:
    """Install the files that are not installed yet, and return them. rpm itself refuses to go back a version."""
    missing = []
    for path in paths:
        if not _is_file_installed(tools, path):
            missing.append(path)
    if not missing:
        return []

    status, output = tools.attempt("rpm", "--upgrade", "--nosignature", "--", *missing)
    if status == 0:
        return missing
    if "transaction lock" in output and "Permission denied" not in output:
        raise Transient("step_failed", complaint("rpm", status, output), "another program is installing packages")
    if "is newer than" in output:
        hint = "name a newer file; to go back, use a command: rpm --upgrade --oldpackage FILE"
        raise failure(complaint("rpm", status, output, "is newer than"), hint)
    raise failure(
        complaint("rpm", status, output, "is needed by|conflicts with"), "the step's log has all that it said"
    )


def _is_file_installed(tools: Tools, path: str) -> bool:
    if not os.path.isfile(path):
        raise failure(f"there is no file {path}", "give a URL, or the path of a file that is there by then")
    query_format = "--queryformat=%{NAME}-%{VERSION}-%{RELEASE}.%{ARCH}"
    release = tools.read("rpm", "--query", "--nosignature", query_format, "--package", path).strip()
    return _rpm_has(tools, release)


def _rpm_has(tools: Tools, package: str) -> bool:
    return tools.ask("rpm", "--query", package).status == 0


def _install_apt(context: Context, wanted: Wanted) -> set[str]:
    return _install_from_repository(context.tools, wanted, "apt", refresh=False)


def _install_yum(context: Context, wanted: Wanted) -> set[str]:
    manager = "dnf" if has_program("dnf") else "yum"
    return _install_from_repository(context.tools, wanted, manager, refresh=True)


def _install_from_repository(tools: Tools, wanted: Wanted, manager: str, *, refresh: bool) -> set[str]:
    changed_packages = packages.install(tools, _newest_of_each(wanted), manager, refresh=refresh)
    if not changed_packages:
        return set()

    changed_keys = keys_of(changed_packages, wanted)
    # A key may be a name that a package only provides, as php8.2 does `php` on Amazon Linux 2023.
    for key in wanted.keys() - changed_keys:
        providers = packages.providers(tools, key, manager)
        if changed_packages & providers:
            changed_keys.add(key)
    return changed_keys


def _install_zypper(context: Context, wanted: Wanted) -> set[str]:
    missing = []
    for package in _newest_of_each(wanted):
        if not _rpm_has(context.tools, _with_version(package.name, "-", package.version)):
            missing.append(package)

    if missing:
        arguments = [_with_version(package.name, "=", package.version) for package in missing]
        context.tools.change("zypper", "--non-interactive", "install", "--oldpackage", *arguments)
    return {package.name for package in missing}


def _install_python(context: Context, wanted: Wanted) -> set[str]:
    requirements = []
    for name, version in _each_version(wanted):
        is_url = "://" in version
        requirements.append(version if is_url else _with_version(name, "==", version))

    context.tools.change("pip3", "install", *requirements)
    return set(wanted)


def _install_rubygems(context: Context, wanted: Wanted) -> set[str]:
    changed_keys = set()
    for name, version in _each_version(wanted):
        version_flags = ["--version", version] if version else []
        listing = context.tools.ask("gem", "list", "--installed", f"^{re.escape(name)}$", *version_flags)
        if listing.status != 0:
            context.tools.change("gem", "install", "--no-document", name, *version_flags)
            changed_keys.add(name)
    return changed_keys


def _with_version(name: str, separator: str, version: str) -> str:
    return f"{name}{separator}{version}" if version else name


def _each_version(wanted: Wanted) -> list[tuple[str, str]]:
    """Return a pair for each key and version. A key with no version gets an empty one."""
    pairs = []
    for name, versions in wanted.items():
        for version in versions or [""]:
            pairs.append((name, version))
    return pairs


def _newest_of_each(wanted: Wanted) -> list[Package]:
    """This is for the managers that hold one version of a package at a time."""
    newest = []
    for name, versions in wanted.items():
        version = max(versions, key=_version_order, default="")
        version_without_architecture = re.sub(rf"\.({_ARCHITECTURES})$", "", version)
        newest.append(Package(name, version_without_architecture))
    return newest


def _version_order(version: str) -> list[tuple[bool, int, str]]:
    """Numbers are compared as numbers, and any number is newer than any word."""
    order = []
    for part in re.findall("[0-9]+|[A-Za-z]+", version):
        if part.isdigit():
            order.append((True, int(part), ""))
        else:
            order.append((False, 0, part))
    return order


# The managers run in this order. Each function returns the keys whose packages it changed.
MANAGERS: dict[str, Callable[[Context, Wanted], set[str]]] = {
    "rpm": _install_rpm,
    "apt": _install_apt,
    "yum": _install_yum,
    "zypper": _install_zypper,
    "python": _install_python,
    "rubygems": _install_rubygems,
}
