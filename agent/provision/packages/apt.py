"""Installs packages with apt and dpkg."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

from agent.errors import AgentError
from agent.provision.packages import apt_plan
from agent.provision.packages.apt_plan import Control
from agent.provision.packages.manager import Manager
from agent.provision.packages.names import Installed, Package, fits

FRESH_INDEX_SECONDS = 3600
_KEEP_CONFIG = ("--force-confdef", "--force-confold")
# Without this option, an unknown name with a dot in it is tried as a regular expression.
_EXACT_NAMES = "-oAPT::Cmd::Pattern-Only=true"
_INSTALL = (
    "apt-get",
    "install",
    "--yes",
    "--quiet",
    "--allow-downgrades",
    "--no-auto-remove",
    "-oDpkg::Use-Pty=0",
    _EXACT_NAMES,
    "-oDpkg::Options::=--force-confdef",
    "-oDpkg::Options::=--force-confold",
)
_ABSENT_STATES = ("config-files", "not-installed")
_SETTLED_STATES = ("installed", *_ABSENT_STATES)


class _Row(NamedTuple):
    """A package that dpkg's database knows."""

    package: Installed
    state: str
    provides: str


class Apt(Manager):
    suffix = ".deb"
    describe_file = ("dpkg-deb", "--show", "--showformat=${Package} ${Version}")
    env: ClassVar[dict[str, str]] = {
        "DEBIAN_FRONTEND": "noninteractive",
        "APT_LISTCHANGES_FRONTEND": "none",
        "UCF_FORCE_CONFFOLD": "1",
    }

    def installed(self) -> set[Installed]:
        return {row.package for row in self._database() if row.state == "installed"}

    def install(self, missing: Sequence[Package], kept: Sequence[Package]) -> None:
        self._repair(kept)

        arguments = []
        unfinished = self.unfinished()
        if any(unfinished.get(package.name) == "half-installed" for package in missing):
            # Otherwise apt calls a half-unpacked package "already the newest version", and exits 0.
            arguments.append("--reinstall")
        arguments.append("--")
        arguments += [self._argument(package) for package in missing]

        files = [package.file for package in missing if package.file]
        self._install(arguments, kept, files)

    def providers(self, name: str) -> set[Installed]:
        installed = [row for row in self._database() if row.state == "installed"]
        return {row.package for row in installed if name in apt_plan.names_in(row.provides)}

    def offers(self, name: str) -> bool:
        status, output = self.tools.query("apt-cache", "policy", _EXACT_NAMES, name)
        return status != 0 or "Candidate: (none)" not in output

    def automatic(self) -> set[Installed]:
        names = set(self.tools.read("apt-mark", "showauto").split())
        return {package for package in self.installed() if package.name in names or _with_arch(package) in names}

    def mark_wanted(self, packages: Sequence[Installed]) -> None:
        names = [_with_arch(package) for package in packages]
        self.call("apt-mark", "manual", *names)

    def unfinished(self) -> dict[str, str]:
        return {row.package.name: row.state for row in self._database() if row.state not in _SETTLED_STATES}

    def index_is_fresh(self) -> bool:
        # The lists carry the server's dates, but each update works in this folder.
        work_folder = Path("/var/lib/apt/lists/partial")
        if not work_folder.exists():
            return False
        updated_at = work_folder.stat().st_mtime
        if updated_at <= time.time() - FRESH_INDEX_SECONDS:
            return False

        settings = Path("/etc/apt")
        sources = [*settings.glob("sources.list*"), *settings.glob("sources.list.d/*")]
        return all(source.stat().st_mtime < updated_at for source in sources if source.exists())

    def refresh(self) -> None:
        # apt-get exits 0 when a mirror cannot be reached.
        self.call("apt-get", "update", "--quiet", must_not_say="Failed to fetch")

    def _install(self, arguments: Sequence[str], kept: Sequence[Package], files: Sequence[str] = ()) -> None:
        """With --yes, apt settles a conflict by removing whatever is in the way. So its plan is read first."""
        _, simulation = self.tools.query(*_INSTALL, "--simulate", *arguments, env=self.env)
        plan = apt_plan.parse(simulation)
        apt_plan.check_pins(plan, kept)

        if plan.removes:
            apt_plan.check_removals(plan, kept, self._present(), self._arriving(plan, files), self._compares)
            self.call(*_INSTALL, *arguments)
        else:
            # This is also the way when apt could make no plan: the real attempt says why.
            self.call(*_INSTALL, "--no-remove", *arguments)

    def _present(self) -> list[Control]:
        rows = [row for row in self._database() if row.state not in _ABSENT_STATES]
        return [Control(row.package.name, row.package.version, row.provides) for row in rows]

    def _arriving(self, plan: apt_plan.Plan, files: Sequence[str]) -> list[Control]:
        texts = [self.tools.read("dpkg-deb", "--field", file) for file in files]
        if plan.installs:
            names = [str(package) for package in plan.installs]
            _, shown = self.tools.query("apt-cache", "show", *names)
            texts.append(shown)
        return apt_plan.controls_in("\n\n".join(texts))

    def _compares(self, version: str, operator: str, other: str) -> bool:
        return self.tools.ask("dpkg", "--compare-versions", version, operator, other).status == 0

    def _repair(self, kept: Sequence[Package]) -> None:
        """Finish what a dpkg that was cut off began. Until then, apt refuses to do anything."""
        has_journal = any(entry.name.isdigit() for entry in Path("/var/lib/dpkg/updates").glob("*"))
        unfinished = self.unfinished()
        if not unfinished and not has_journal:
            return
        with self._as_far_as_it_goes():
            self.call("dpkg", *_KEEP_CONFIG, "--configure", "--pending")
        for name, state in unfinished.items():
            if state == "half-installed":
                with self._as_far_as_it_goes():
                    self._install(["--reinstall", "--", name], kept)
        with self._as_far_as_it_goes():
            self._install(["--fix-broken"], kept)

    @contextlib.contextmanager
    def _as_far_as_it_goes(self) -> Iterator[None]:
        """Let a repair fail, as what is left may need the very package that is about to be installed."""
        try:
            yield
        except AgentError as error:
            if error.answer == "lock" or self.tools.deadline.stopped():
                raise

    def _database(self) -> list[_Row]:
        shape = "--showformat=${Package}\t${Architecture}\t${Version}\t${db:Status-Status}\t${Provides}\n"
        rows = []
        for line in self.tools.read("dpkg-query", "--show", shape).splitlines():
            name, arch, version, state, provides = line.split("\t")
            rows.append(_Row(Installed(name, arch, version), state, provides))
        return rows

    def _argument(self, package: Package) -> str:
        if package.file:
            return package.file
        if not package.version:
            return package.name
        return f"{package.name}={self._newest_fitting_version(package)}"

    def _newest_fitting_version(self, package: Package) -> str:
        """If no version on offer fits the pin, return the pin itself."""
        # madison prints "name | version | source", newest first.
        for line in self.tools.ask("apt-cache", "madison", package.name).stdout.splitlines():
            columns = line.split("|")
            if len(columns) != 3:
                continue
            version = columns[1].strip()
            if fits(version, package.version):
                return version
        return package.version


def _with_arch(package: Installed) -> str:
    return f"{package.name}:{package.arch}"
