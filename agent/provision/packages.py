"""Installs what is missing, with apt, dnf, yum or plain rpm."""

from __future__ import annotations

import fnmatch
import os
import re
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

from agent.deadline import Deadline
from agent.errors import AgentError, Missing, Transient
from agent.host import process
from agent.provision.tools import Tools, complaint

MIRROR_SECONDS = 180
FRESH_INDEX_SECONDS = 3600

# No "-" first, where it would be an option, nor last, where it tells apt to remove the package.
_NAMED = re.compile(r"(@?\w(?:[\w.+:-]*[\w+])?)(?:=(\w(?:[\w.+:~^*-]*[\w+~*])?))?", re.ASCII)
_LOCKED = r"Could not get lock|Unable to lock|lock was locked|is locked by another|can't create transaction lock"
_MIRROR = (
    r"Failed to fetch|Failed to download|Curl error|Cannot download|Error downloading|[Nn]o more mirrors"
    r"|Cannot find a valid baseurl|Could not retrieve mirrorlist|Cannot retrieve"
    r"|\[Errno 2\] No such file or directory"  # another dnf has cleaned the cache under this one
)
_UNKNOWN = (
    r"Unable to locate package|has no installation candidate|' was not found|unmet dependencies"
    r"|No match for argument|Unable to find a match|No package .* available|nothing provides"
)


class Package(NamedTuple):
    name: str
    version: str = ""  # any, if empty
    file: str = ""

    @classmethod
    def parse(cls, text: str) -> Package:
        """Raises ValueError."""
        if text.endswith((".deb", ".rpm")):
            if not text.startswith("/"):
                raise ValueError(f'"{text}" must be an absolute path; get a remote file with a fetch step first')
            return cls("", file=text)
        if not (named := _NAMED.fullmatch(text)):
            raise ValueError(f'"{text}" is not a package: write nginx, nginx=1.24.0 or /opt/app.deb, several as a list')
        return cls(named[1], named[2] or "")


class Installed(NamedTuple):
    name: str
    arch: str
    version: str

    def satisfies(self, wanted: Package) -> bool:
        names = (self.name, f"{self.name}:{self.arch}", f"{self.name}.{self.arch}")
        return wanted.name in names and fits(self.version, wanted.version)


def fits(version: str, pin: str) -> bool:
    """A pin may leave out the epoch and the distribution's release, so that one pin serves every manager."""
    forms = (version, version.partition(":")[2] or version)
    return not pin or any(fnmatch.fnmatchcase(cut, pin) for form in forms for cut in (form, form.rsplit("-", 1)[0]))


def install(tools: Tools, wanted: Sequence[Package], manager: str = "", *, refresh: bool = True) -> set[str]:
    """Returns the names of all that changed. `manager` is apt, dnf, yum or rpm; by default, the host's own.

    With `refresh`, an index that is old, or lacks a package, is fetched again.
    """
    name = manager or _host_manager()
    using = _MANAGERS[name](tools, name)
    wanted = [using.identified(package) for package in wanted]
    before = using.installed()
    if not _lacking(wanted, before):
        return set()
    mirrors = Deadline()

    def attempt() -> None:
        # Whoever held the lock may have installed some, and naming those again would upgrade them.
        if not (missing := _lacking(wanted, using.installed())):
            return
        try:
            _install_missing(using, missing, refresh)
        except Transient as error:
            if error.answer == "mirror":
                using.distrusts_index = True
                mirrors.reset(min(mirrors.remaining(), MIRROR_SECONDS))
                if mirrors.stopped():
                    raise AgentError(error.code, error.message, error.hint) from error
            raise

    tools.patiently(attempt, longest=5)
    after = using.installed()
    # A bare name may be one that another package provides. For those, the manager's word is taken.
    unfinished = using.unfinished()
    if unmet := [package for package in _lacking(wanted, after) if package.version or package.name in unfinished]:
        raise AgentError(
            "step_failed",
            f"{name} reported success, but {'='.join(filter(None, unmet[0][:2]))} is not installed",
            "look for a hold, a version lock or an exclude on it",
        )
    return {package.name for package in after - before}


def _install_missing(using: _Manager, missing: Sequence[Package], refresh: bool) -> None:
    using.repair()
    if not refresh:
        using.install(missing)
        return
    if not using.distrusts_index and (all(package.file for package in missing) or using.index_is_fresh()):
        try:
            using.install(missing)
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
        using.install(missing)
    except Missing as error:
        if trouble is None:
            raise
        trouble.message = f"{error.message}, after {trouble.message}"
        raise trouble from error


def _lacking(wanted: Sequence[Package], installed: set[Installed]) -> list[Package]:
    return [package for package in wanted if not any(have.satisfies(package) for have in installed)]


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


class _Manager:
    suffix: ClassVar[str]
    describe_file: ClassVar[tuple[str, ...]]
    env: ClassVar[dict[str, str]] = {}

    def __init__(self, tools: Tools, name: str) -> None:
        self.tools, self.name = tools, name
        self.distrusts_index = False

    def installed(self) -> set[Installed]:
        raise NotImplementedError

    def install(self, packages: Sequence[Package]) -> None:
        raise NotImplementedError

    def unfinished(self) -> dict[str, str]:
        """By name, the state of each package whose installation was cut off or failed."""
        return {}

    def index_is_fresh(self) -> bool:
        return True

    def refresh(self) -> None:
        pass

    def repair(self) -> None:
        pass

    def identified(self, package: Package) -> Package:
        if not package.file:
            return package
        if not os.path.isfile(package.file):
            raise AgentError("step_failed", f"there is no file {package.file}", "fetch it in an earlier step")
        if package.file.endswith((".deb", ".rpm")) and not package.file.endswith(self.suffix):
            raise AgentError("step_failed", f"{self.name} cannot install {package.file}", f"use a {self.suffix} file")
        name, version = self.tools.read(*self.describe_file, package.file).split()
        return Package(name, version, package.file)

    def call(self, *argv: str, must_not_say: str = "") -> None:
        status, said = self.tools.attempt(*argv, env=self.env)
        if status == 0 and not (must_not_say and re.search(must_not_say, said)):
            return
        if re.search(_LOCKED, said) and "Permission denied" not in said:
            hint = "another program is installing packages: raise the timeout, or turn it off in the image"
            raise Transient("step_failed", complaint(argv[0], status, said, _LOCKED), hint, answer="lock")
        if re.search(_MIRROR, said):
            hint = "check the route to the repository, and the proxy in env"
            raise Transient("step_failed", complaint(argv[0], status, said, _MIRROR), hint, answer="mirror")
        if re.search(_UNKNOWN, said):
            hint = "check the name and the version, and that an earlier step adds its repository"
            raise Missing("step_failed", complaint(argv[0], status, said, _UNKNOWN), hint)
        said = re.sub(r"(?m)^(dpkg: error processing .*:)\s+", r"E: \1 ", said)  # the cause is on the next line
        raise AgentError("step_failed", complaint(argv[0], status, said), "the step's log has all that it said")


class _Apt(_Manager):
    suffix = ".deb"
    describe_file = ("dpkg-deb", "--show", "--showformat=${Package} ${Version}")
    env: ClassVar[dict[str, str]] = {
        "DEBIAN_FRONTEND": "noninteractive",
        "APT_LISTCHANGES_FRONTEND": "none",
        "UCF_FORCE_CONFFOLD": "1",
        "NEEDRESTART_SUSPEND": "1",  # it restarts whatever uses an upgraded library, cloud-final included
    }
    _KEEP_CONFIG = ("--force-confdef", "--force-confold")
    _INSTALL = (
        *("apt-get", "install", "--yes", "--quiet", "--allow-downgrades", "-oDpkg::Use-Pty=0"),
        "-oAPT::Cmd::Pattern-Only=true",  # or an unknown name with a dot in it is tried as a regular expression
        *(f"-oDpkg::Options::={option}" for option in _KEEP_CONFIG),
    )

    def installed(self) -> set[Installed]:
        return {package for package, state in self._states() if state == "installed"}

    def install(self, packages: Sequence[Package]) -> None:
        # Otherwise apt calls a half-unpacked package "already the newest version", and exits 0.
        unfinished = self.unfinished()
        again = any(unfinished.get(package.name) == "half-installed" for package in packages)
        self.call(*self._INSTALL, *["--reinstall"] * again, "--", *map(self._argument, packages))

    def unfinished(self) -> dict[str, str]:
        settled = ("installed", "config-files", "not-installed")
        return {package.name: state for package, state in self._states() if state not in settled}

    def index_is_fresh(self) -> bool:
        # The lists carry the server's dates, but each update works in this folder.
        partial, settings = Path("/var/lib/apt/lists/partial"), Path("/etc/apt")
        sources = [*settings.glob("sources.list*"), *settings.glob("sources.list.d/*")]
        changed = [source.stat().st_mtime for source in sources if source.exists()]
        return partial.exists() and partial.stat().st_mtime > max([time.time() - FRESH_INDEX_SECONDS, *changed])

    def refresh(self) -> None:
        # It exits 0 when a mirror cannot be reached.
        self.call("apt-get", "update", "--quiet", must_not_say="Failed to fetch")

    def repair(self) -> None:
        """Finish what a dpkg that was cut off began. Until then, apt refuses to do anything."""
        journal = any(entry.name.isdigit() for entry in Path("/var/lib/dpkg/updates").glob("*"))
        if not (unfinished := self.unfinished()) and not journal:
            return
        half_unpacked = [name for name, state in unfinished.items() if state == "half-installed"]
        for command in (
            ("dpkg", *self._KEEP_CONFIG, "--configure", "--pending"),
            *((*self._INSTALL, "--reinstall", "--", name) for name in half_unpacked),
            (*self._INSTALL, "--fix-broken"),
        ):
            try:
                self.call(*command)
            except AgentError as error:
                # What is left may need the very package that is about to be installed.
                if error.answer == "lock" or self.tools.deadline.stopped():
                    raise

    def _states(self) -> list[tuple[Installed, str]]:
        shape = "--showformat=${Package}\t${Architecture}\t${Version}\t${db:Status-Status}\n"
        rows = (line.split("\t") for line in self.tools.read("dpkg-query", "--show", shape).splitlines())
        return [(Installed(name, arch, version), state) for name, arch, version, state in rows]

    def _argument(self, package: Package) -> str:
        if package.file or not package.version:
            return package.file or package.name
        rows = (line.split("|") for line in self.tools.ask("apt-cache", "madison", package.name).stdout.splitlines())
        offered = (row[1].strip() for row in rows if len(row) == 3)  # newest first
        return f"{package.name}={next((one for one in offered if fits(one, package.version)), package.version)}"


class _Rpm(_Manager):
    """Local files alone, with no dependency fetched."""

    suffix = ".rpm"
    _VERSION = "%|EPOCH?{%{EPOCH}}:{0}|:%{VERSION}-%{RELEASE}"
    describe_file = ("rpm", "--query", "--nosignature", f"--queryformat=%{{NAME}} {_VERSION}", "--package")

    def installed(self) -> set[Installed]:
        shape = f"--queryformat=%{{NAME}} %{{ARCH}} {self._VERSION}\n"
        listed = self.tools.read("rpm", "--query", "--all", "--nosignature", "--nodigest", shape)
        return {Installed(*line.split()) for line in listed.splitlines()}

    def install(self, packages: Sequence[Package]) -> None:
        self.call("rpm", "--upgrade", "--oldpackage", "--nosignature", "--", *(package.file for package in packages))


class _Dnf(_Rpm):
    """And yum. Both wait for their own lock, though not for rpm's, and know when their index is old."""

    def install(self, packages: Sequence[Package]) -> None:
        # Otherwise one unknown name among several may be passed over.
        strict = "--setopt=skip_missing_names_on_install=False" if self.name == "yum" else "--setopt=strict=True"
        self.call(self.name, "-y", strict, "install", *map(self._argument, packages))

    def refresh(self) -> None:
        self.call(self.name, "clean", "expire-cache")

    @staticmethod
    def _argument(package: Package) -> str:
        return package.file or "-".join(filter(None, (package.name, package.version)))


class _Yum(_Dnf):
    def install(self, packages: Sequence[Package]) -> None:
        """Unlike dnf, it does not go back to an older version unless it is told to."""
        have = self.installed()
        pinned = [p for p in packages if p.version and any(other.name == p.name for other in have)]
        try:
            super().install(packages)
        except AgentError as error:
            if not (pinned and "Nothing to do" in error.message):
                raise
        if pinned and (older := _lacking(pinned, self.installed())):
            self.call(self.name, "-y", "downgrade", *map(self._argument, older))


_MANAGERS: dict[str, type[_Manager]] = {"apt": _Apt, "dnf": _Dnf, "yum": _Yum, "rpm": _Rpm}
