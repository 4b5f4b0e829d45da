"""apt and dpkg."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import ClassVar

from agent.errors import AgentError
from agent.provision.packages import apt_plan
from agent.provision.packages.apt_plan import Control
from agent.provision.packages.manager import Manager
from agent.provision.packages.names import Installed, Package, fits

FRESH_INDEX_SECONDS = 3600
_KEEP_CONFIG = ("--force-confdef", "--force-confold")
_INSTALL = (
    *("apt-get", "install", "--yes", "--quiet", "--allow-downgrades", "--no-auto-remove", "-oDpkg::Use-Pty=0"),
    "-oAPT::Cmd::Pattern-Only=true",  # or an unknown name with a dot in it is tried as a regular expression
    *(f"-oDpkg::Options::={option}" for option in _KEEP_CONFIG),
)


class Apt(Manager):
    suffix = ".deb"
    describe_file = ("dpkg-deb", "--show", "--showformat=${Package} ${Version}")
    env: ClassVar[dict[str, str]] = {
        "DEBIAN_FRONTEND": "noninteractive",
        "APT_LISTCHANGES_FRONTEND": "none",
        "UCF_FORCE_CONFFOLD": "1",
    }

    def installed(self) -> set[Installed]:
        return {package for package, state, _ in self._database() if state == "installed"}

    def install(self, missing: Sequence[Package], kept: Sequence[Package]) -> None:
        self._repair(kept)
        # Otherwise apt calls a half-unpacked package "already the newest version", and exits 0.
        unfinished = self.unfinished()
        again = ["--reinstall"] if any(unfinished.get(package.name) == "half-installed" for package in missing) else []
        files = [package.file for package in missing if package.file]
        self._install([*again, "--", *map(self._argument, missing)], kept, files)

    def providers(self, name: str) -> set[Installed]:
        return {
            package
            for package, state, provides in self._database()
            if state == "installed" and name in apt_plan.names_in(provides)
        }

    def offers(self, name: str) -> bool:
        status, said = self.tools.look("apt-cache", "policy", "-oAPT::Cmd::Pattern-Only=true", name)
        return status != 0 or "Candidate: (none)" not in said

    def automatic(self) -> set[Installed]:
        names = set(self.tools.read("apt-mark", "showauto").split())
        return {package for package in self.installed() if {package.name, f"{package.name}:{package.arch}"} & names}

    def mark_wanted(self, packages: Sequence[Installed]) -> None:
        self.call("apt-mark", "manual", *(f"{package.name}:{package.arch}" for package in packages))

    def unfinished(self) -> dict[str, str]:
        settled = ("installed", "config-files", "not-installed")
        return {package.name: state for package, state, _ in self._database() if state not in settled}

    def index_is_fresh(self) -> bool:
        # The lists carry the server's dates, but each update works in this folder.
        partial, settings = Path("/var/lib/apt/lists/partial"), Path("/etc/apt")
        sources = [*settings.glob("sources.list*"), *settings.glob("sources.list.d/*")]
        changed = [source.stat().st_mtime for source in sources if source.exists()]
        return partial.exists() and partial.stat().st_mtime > max([time.time() - FRESH_INDEX_SECONDS, *changed])

    def refresh(self) -> None:
        # It exits 0 when a mirror cannot be reached.
        self.call("apt-get", "update", "--quiet", must_not_say="Failed to fetch")

    def _install(self, arguments: Sequence[str], kept: Sequence[Package], files: Sequence[str] = ()) -> None:
        """With --yes, apt settles a conflict by removing whatever is in the way. So its plan is read first."""
        plan = apt_plan.parse(self.tools.look(*_INSTALL, "--simulate", *arguments, env=self.env)[1])
        apt_plan.check_pins(plan, kept)
        if plan.removes:
            present = [
                Control(have.name, have.version, provides)
                for have, state, provides in self._database()
                if state not in ("config-files", "not-installed")
            ]
            apt_plan.check_removals(plan, kept, present, self._arriving(plan, files), self._compares)
            self.call(*_INSTALL, *arguments)
        else:  # also when it could make no plan: the real attempt says why
            self.call(*_INSTALL, "--no-remove", *arguments)

    def _arriving(self, plan: apt_plan.Plan, files: Sequence[str]) -> list[Control]:
        texts = [self.tools.read("dpkg-deb", "--field", file) for file in files]
        if plan.installs:
            texts.append(self.tools.look("apt-cache", "show", *map(str, plan.installs))[1])
        return apt_plan.controls_in("\n\n".join(texts))

    def _compares(self, version: str, operator: str, other: str) -> bool:
        return self.tools.ask("dpkg", "--compare-versions", version, operator, other).status == 0

    def _repair(self, kept: Sequence[Package]) -> None:
        """Finish what a dpkg that was cut off began. Until then, apt refuses to do anything."""
        journal = any(entry.name.isdigit() for entry in Path("/var/lib/dpkg/updates").glob("*"))
        if not (unfinished := self.unfinished()) and not journal:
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
        """What is left may need the very package that is about to be installed."""
        try:
            yield
        except AgentError as error:
            if error.answer == "lock" or self.tools.deadline.stopped():
                raise

    def _database(self) -> list[tuple[Installed, str, str]]:
        """Each package that dpkg knows, with its state and its Provides."""
        shape = "--showformat=${Package}\t${Architecture}\t${Version}\t${db:Status-Status}\t${Provides}\n"
        rows = (line.split("\t") for line in self.tools.read("dpkg-query", "--show", shape).splitlines())
        return [(Installed(name, arch, version), state, provides) for name, arch, version, state, provides in rows]

    def _argument(self, package: Package) -> str:
        if package.file or not package.version:
            return package.file or package.name
        rows = (line.split("|") for line in self.tools.ask("apt-cache", "madison", package.name).stdout.splitlines())
        offered = (row[1].strip() for row in rows if len(row) == 3)  # newest first
        return f"{package.name}={next((one for one in offered if fits(one, package.version)), package.version)}"
