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


def install(
    tools: Tools, wanted: Sequence[Package], manager: str = "", *, refresh: bool = True, mark: bool = False
) -> set[str]:
    """Returns the names of all that changed. `manager` is apt, dnf or yum; by default, the host's own.

    With `refresh`, an index that is old, or lacks a package, is fetched again.
    With `mark`, those that were there only as dependencies are marked as wanted.
    """
    name = manager or _host_manager()
    using = _MANAGERS[name](tools, name)
    wanted = [using.identified(package) for package in wanted]
    before = after = using.installed()
    if lacking(wanted, before):
        _install_patiently(using, wanted, refresh)
        after = using.installed()
        _check(using, wanted, after)
    if mark:
        _keep_from_autoremove(using, wanted, before, after)
    return {package.name for package in after - before}


def providers(tools: Tools, name: str, manager: str) -> set[str]:
    """The names of the installed packages that answer to this one."""
    return {package.name for package in _MANAGERS[manager](tools, manager).providers(name)}


def _install_patiently(using: Manager, wanted: Sequence[Package], refresh: bool) -> None:
    mirrors = Deadline()

    def attempt() -> None:
        # Whoever held the lock may have installed some, and naming those again would upgrade them.
        if not (missing := lacking(wanted, using.installed())):
            return
        try:
            if refresh:
                _install_from_a_good_index(using, wanted, missing)
            else:
                _install_missing(using, wanted, missing)
        except Transient as error:
            if error.answer == "mirror":
                using.distrusts_index = True
                mirrors.reset(min(mirrors.remaining(), MIRROR_SECONDS))
                if mirrors.stopped():
                    raise AgentError(error.code, error.message, error.hint) from error
            raise

    using.tools.patiently(attempt, longest=5)


def _install_from_a_good_index(using: Manager, wanted: Sequence[Package], missing: Sequence[Package]) -> None:
    if not using.distrusts_index and (all(package.file for package in missing) or using.index_is_fresh()):
        try:
            _install_missing(using, wanted, missing)
            return
        except Missing:
            pass  # the index may be too old to know it
    trouble = None
    try:
        using.refresh()
    except AgentError as error:
        if error.answer == "lock" or using.tools.deadline.stopped():
            raise
        trouble = error  # one dead repository must not stop what the others have
    try:
        _install_missing(using, wanted, missing)
    except Missing as error:
        if trouble is None:
            raise
        trouble.message = f"{error.message}, after {trouble.message}"
        raise trouble from error


def _install_missing(using: Manager, wanted: Sequence[Package], missing: Sequence[Package]) -> None:
    """Naming a virtual package would upgrade its provider. Only the index can tell that a name is virtual."""
    missing = [one for one in missing if one.version or not using.providers(one.name) or using.offers(one.name)]
    if missing:
        using.install(missing, [package for package in wanted if package not in missing])


def _check(using: Manager, wanted: Sequence[Package], installed: set[Installed]) -> None:
    """A bare name may be a group, or one that another package provides. For those, the manager's word is taken."""
    unfinished = using.unfinished()
    for package in lacking(wanted, installed):
        if package.version or package.name in unfinished:
            message = f"{using.name} reported success, but {package} is not installed"
            raise AgentError("step_failed", message, "look for a hold, a version lock or an exclude on it")


def _keep_from_autoremove(
    using: Manager, wanted: Sequence[Package], before: set[Installed], after: set[Installed]
) -> None:
    """What the manager has just installed by name, it has marked itself."""
    earlier = {package.name for package in before}
    choices = [{have for have in after if have.satisfies(one)} or using.providers(one.name) for one in wanted]
    choices = [choice for choice in choices if any(package.name in earlier for package in choice)]
    automatic = using.automatic() if choices else set()
    if unwanted := sorted({min(choice) for choice in choices if choice <= automatic}):
        using.mark_wanted(unwanted)


def _host_manager() -> str:
    path = process.environment(None, {})["PATH"]
    present = [name for name in ("apt", "dnf", "yum") if shutil.which(name.replace("apt", "apt-get"), path=path)]
    if not present:
        raise AgentError("step_failed", "this host has none of apt, dnf and yum", "install packages in a run step")
    # Either family can have the other's tools, so with both it is the database that tells.
    dpkg = Path("/var/lib/dpkg/status")
    if len(present) > 1 and present[0] == "apt" and not (dpkg.exists() and dpkg.stat().st_size):
        return present[1]
    return present[0]
