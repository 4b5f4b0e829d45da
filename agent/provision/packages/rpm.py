"""Installs packages with dnf and yum."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from agent.errors import AgentError, Missing, Transient
from agent.provision.packages.manager import Manager
from agent.provision.packages.names import Installed, Package, lacking

_VERSION = "%|EPOCH?{%{EPOCH}}:{0}|:%{VERSION}-%{RELEASE}"
# Some plugins, such as subscription-manager, call a server whatever the command.
_OFFLINE = "--setopt=plugins=False"
_LISTING = ("--nosignature", "--nodigest", f"--queryformat=%{{NAME}} %{{ARCH}} {_VERSION}\n")


class _Rpm(Manager):
    """Both dnf and yum wait for their own lock, though not for rpm's, and know when their index is old.

    Neither removes a package to settle a conflict: only one that a new package obsoletes.
    """

    suffix = ".rpm"
    describe_file = ("rpm", "--query", "--nosignature", f"--queryformat=%{{NAME}} {_VERSION}", "--package")

    def installed(self) -> set[Installed]:
        return _packages_in(self.tools.read("rpm", "--query", "--all", *_LISTING))

    def providers(self, name: str) -> set[Installed]:
        query = self.tools.ask("rpm", "--query", *_LISTING, "--whatprovides", name)
        return _packages_in(query.stdout) if query.status == 0 else set()

    def offers(self, name: str) -> bool:
        _, output = self.tools.query(self.name, "-y", "list", name)
        return not re.search("(?i)no match", output)

    def refresh(self) -> None:
        self.call(self.name, "clean", "expire-cache")


class Dnf(_Rpm):
    # Removing a package also removes all that needs it, which may be dnf itself.
    conflict_hint = "choose packages that go together, or exchange them in an earlier run step: dnf -y swap OLD NEW"

    def install(self, missing: Sequence[Package], kept: Sequence[Package]) -> None:
        """A name is met by an installed package that provides it, and that the real one conflicts with.

        Amazon Linux 2023 has curl-minimal for curl, and gnupg2-minimal for gnupg2.
        """
        provided = [package for package in missing if not package.version and self.providers(package.name)]
        absent = [package for package in missing if package not in provided]
        if absent:
            self._install_beside(absent, kept)

        for package in provided:
            try:
                self._install_beside([package], [*kept, *absent])
            except AgentError as error:
                if error.answer != "conflict":
                    raise
                provider = min(self.providers(package.name)).name
                self.tools.output(f"{package.name} is there already: {provider} provides it\n".encode())

    def _install_beside(self, missing: Sequence[Package], kept: Sequence[Package]) -> None:
        """The pins that are met are named too, or a dependency could move them."""
        pinned = [Package(package.name, package.version) for package in kept if package.version]
        if not pinned:
            self._install(missing)
            return

        exact_versions = []
        for installed in self.installed():
            if any(installed.satisfies(pin) for pin in pinned):
                exact_versions.append(Package(installed.name, installed.version))

        try:
            self._install([*missing, *exact_versions])
        except (Missing, Transient):
            raise
        except AgentError:
            # A pin such as 2.* leaves room for another version.
            self._install([*missing, *pinned])

    def automatic(self) -> set[Installed]:
        shape = "--queryformat=%{name}.%{arch} %{reason}\n"
        listed = self.tools.read("dnf", _OFFLINE, "--quiet", "repoquery", "--installed", shape)
        names = re.findall(r"(?im)^(\S+) .*(?:dependency|clean)$", listed)
        return {package for package in self.installed() if f"{package.name}.{package.arch}" in names}

    def mark_wanted(self, packages: Sequence[Installed]) -> None:
        is_dnf5 = os.path.realpath("/usr/bin/dnf").endswith("dnf5")
        reason = "user" if is_dnf5 else "install"
        names = [f"{package.name}.{package.arch}" for package in packages]
        self.call("dnf", _OFFLINE, "-y", "mark", reason, *names)

    def _install(self, packages: Sequence[Package]) -> None:
        # Otherwise one unknown name among several may be passed over.
        self.call("dnf", "-y", "--setopt=strict=True", "install", *map(_argument, packages))


class Yum(_Rpm):
    def install(self, missing: Sequence[Package], kept: Sequence[Package]) -> None:
        """Unlike dnf, yum does not go back to an older version unless it is told to."""
        installed_names = {package.name for package in self.installed()}
        at_other_version = [package for package in missing if package.version and package.name in installed_names]
        try:
            self.call("yum", "-y", "--setopt=skip_missing_names_on_install=False", "install", *map(_argument, missing))
        except AgentError as error:
            may_need_downgrade = at_other_version and "Nothing to do" in error.message
            if not may_need_downgrade:
                raise
        if not at_other_version:
            return

        to_downgrade = lacking(at_other_version, self.installed())
        if to_downgrade:
            self.call("yum", "-y", "downgrade", *map(_argument, to_downgrade))


def _argument(package: Package) -> str:
    if package.file:
        return package.file
    if package.version:
        return f"{package.name}-{package.version}"
    return package.name


def _packages_in(listed: str) -> set[Installed]:
    return {Installed(*line.split()) for line in listed.splitlines()}
