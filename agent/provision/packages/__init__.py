"""Installs what is missing, with apt, dnf or yum."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from pathlib import Path

from agent.deadline import Deadline
from agent.errors import AgentError, Missing, Transient
from agent.host import process
from agent.provision.packages.apt import Apt
from agent.provision.packages.manager import Manager
from agent.provision.packages.names import Installed, Package, fits, lacking
from agent.provision.packages.rpm import Dnf, Yum
from agent.provision.tools import Tools

__all__ = ["Package", "fits", "install", "providers"]

MIRROR_SECONDS = 180
_MANAGERS: dict[str, type[Manager]] = {"apt": Apt, "dnf": Dnf, "yum": Yum}
_PROGRAMS = {"apt": "apt-get", "dnf": "dnf", "yum": "yum"}


def install(
    tools: Tools, wanted: Sequence[Package], manager: str = "", *, refresh: bool = True, mark: bool = False
) -> set[str]:
    """Return the names of all packages that changed. `manager` is apt, dnf or yum; by default, the host's own.

    With `refresh`, an index that is old, or lacks a package, is fetched again.
    With `mark`, the packages that were there only as dependencies are marked as wanted.
    """
    backend = _backend(tools, manager or _host_manager())
    wanted = [backend.identified(package) for package in wanted]

    before = backend.installed()
    after = before
    if lacking(wanted, before):
        _install_patiently(backend, wanted, refresh)
        after = backend.installed()
        _check(backend, wanted, after)

    if mark:
        _keep_from_autoremove(backend, wanted, before, after)
    return {package.name for package in after - before}


def providers(tools: Tools, name: str, manager: str) -> set[str]:
    """Return the names of the installed packages that answer to this one."""
    return {package.name for package in _backend(tools, manager).providers(name)}


def _backend(tools: Tools, name: str) -> Manager:
    return _MANAGERS[name](tools, name)


def _install_patiently(backend: Manager, wanted: Sequence[Package], refresh: bool) -> None:
    # It starts to run at the first failure of a mirror.
    mirror_deadline = Deadline()

    def attempt() -> None:
        # Whoever held the lock may have installed some, and naming those again would upgrade them.
        missing = lacking(wanted, backend.installed())
        if not missing:
            return

        try:
            if refresh:
                _install_from_a_good_index(backend, wanted, missing)
            else:
                _install_missing(backend, wanted, missing)
        except Transient as error:
            if error.answer == "mirror":
                backend.distrusts_index = True
                mirror_deadline.reset(min(mirror_deadline.remaining(), MIRROR_SECONDS))
                if mirror_deadline.stopped():
                    raise AgentError(error.code, error.message, error.hint) from error
            raise

    backend.tools.patiently(attempt, longest=5)


def _install_from_a_good_index(backend: Manager, wanted: Sequence[Package], missing: Sequence[Package]) -> None:
    if _index_may_do(backend, missing):
        try:
            _install_missing(backend, wanted, missing)
            return
        except Missing:
            pass  # The index may be too old to know the package.

    refresh_error = None
    try:
        backend.refresh()
    except AgentError as error:
        if error.answer == "lock" or backend.tools.deadline.stopped():
            raise
        # One dead repository must not stop what the others have.
        refresh_error = error

    try:
        _install_missing(backend, wanted, missing)
    except Missing as error:
        if refresh_error is None:
            raise
        refresh_error.message = f"{error.message}, after {refresh_error.message}"
        raise refresh_error from error


def _index_may_do(backend: Manager, missing: Sequence[Package]) -> bool:
    if backend.distrusts_index:
        return False
    are_all_files = all(package.file for package in missing)
    return are_all_files or backend.index_is_fresh()


def _install_missing(backend: Manager, wanted: Sequence[Package], missing: Sequence[Package]) -> None:
    to_install = [package for package in missing if not _is_provided_virtual(backend, package)]
    if to_install:
        kept = [package for package in wanted if package not in to_install]
        backend.install(to_install, kept)


def _is_provided_virtual(backend: Manager, package: Package) -> bool:
    """Naming a virtual package would upgrade its provider. Only the index can tell that a name is virtual."""
    if package.version or not backend.providers(package.name):
        return False
    return not backend.offers(package.name)


def _check(backend: Manager, wanted: Sequence[Package], installed: set[Installed]) -> None:
    """A bare name may be a group, or one that another package provides. For those, the manager's word is taken."""
    unfinished = backend.unfinished()
    for package in lacking(wanted, installed):
        if package.version or package.name in unfinished:
            message = f"{backend.name} reported success, but {package} is not installed"
            raise AgentError("step_failed", message, "look for a hold, a version lock or an exclude on it")


def _keep_from_autoremove(
    backend: Manager, wanted: Sequence[Package], before: set[Installed], after: set[Installed]
) -> None:
    """Only packages that were there before need a mark. What the manager has just installed, it has marked itself."""
    earlier_names = {package.name for package in before}

    # Each choice holds the installed packages of which any one meets a wanted name.
    choices = []
    for package in wanted:
        choice = {installed for installed in after if installed.satisfies(package)}
        if not choice:
            choice = backend.providers(package.name)
        if any(installed.name in earlier_names for installed in choice):
            choices.append(choice)
    if not choices:
        return

    automatic = backend.automatic()
    to_mark = {min(choice) for choice in choices if choice <= automatic}
    if to_mark:
        backend.mark_wanted(sorted(to_mark))


def _host_manager() -> str:
    path = process.environment(None, {})["PATH"]
    present = [name for name, program in _PROGRAMS.items() if shutil.which(program, path=path)]
    if not present:
        raise AgentError("step_failed", "this host has none of apt, dnf and yum", "install packages in a run step")

    # Either family can have the other's tools, so with both it is the database that tells.
    has_both_families = "apt" in present and len(present) > 1
    if has_both_families and not _has_dpkg_database():
        present.remove("apt")
    return present[0]


def _has_dpkg_database() -> bool:
    database = Path("/var/lib/dpkg/status")
    return database.exists() and database.stat().st_size > 0
