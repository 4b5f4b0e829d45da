"""What every package manager can do, and how its complaints are read."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import ClassVar

from agent.errors import AgentError, Missing, Transient
from agent.provision.packages.names import Installed, Package
from agent.provision.tools import Tools, complaint

_LOCKED = (
    r"Could not get lock|Unable to lock|lock was locked|is locked by another|can't create transaction lock"
    r"|Failed to obtain rpm transaction lock"
)
_MIRROR = (
    r"Failed to fetch|Failed to download|Curl error|Cannot download|Error downloading|[Nn]o more mirrors"
    r"|Cannot find a valid baseurl|Could not retrieve mirrorlist|Cannot retrieve"
    r"|\[Errno 2\] No such file or directory"  # another dnf has cleaned the cache under this one
)
_UNKNOWN = (
    r"Unable to locate package|has no installation candidate|' was not found|unmet dependencies"
    r"|No match for argument|Unable to find a match|No package .* available|nothing provides"
)
_CONFLICT = r"(Conflicts|Breaks): |conflicts with|cannot install both"
CONFLICT_HINT = "choose packages that go together, or remove the one that is in the way in an earlier run step"


class Manager:
    suffix: ClassVar[str]
    describe_file: ClassVar[tuple[str, ...]]
    env: ClassVar[dict[str, str]] = {}
    conflict_hint: ClassVar[str] = CONFLICT_HINT

    def __init__(self, tools: Tools, name: str) -> None:
        self.tools, self.name = tools, name
        self.distrusts_index = False

    def installed(self) -> set[Installed]:
        raise NotImplementedError

    def install(self, missing: Sequence[Package], kept: Sequence[Package]) -> None:
        """`kept` are the others that were asked for. They are there, and must be there afterwards."""
        raise NotImplementedError

    def providers(self, name: str) -> set[Installed]:
        """The installed packages that answer to this name besides their own."""
        return set()

    def offers(self, name: str) -> bool:
        """Whether a repository has a package of this very name."""
        return True

    def automatic(self) -> set[Installed]:
        """Those that came as dependencies, and that an autoremove may take."""
        return set()

    def mark_wanted(self, packages: Sequence[Installed]) -> None:
        raise NotImplementedError

    def unfinished(self) -> dict[str, str]:
        """By name, the state of each package whose installation was cut off or failed."""
        return {}

    def index_is_fresh(self) -> bool:
        return True

    def refresh(self) -> None:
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
        said = _with_causes(said)
        if re.search(_LOCKED, said) and "Permission denied" not in said:
            hint = "another program is installing packages: raise the timeout, or turn it off in the image"
            raise Transient("step_failed", complaint(argv[0], status, said, _LOCKED), hint, answer="lock")
        if re.search(_MIRROR, said):
            hint = "check the route to the repository, and the proxy in env"
            raise Transient("step_failed", complaint(argv[0], status, said, _MIRROR), hint, answer="mirror")
        is_conflict = bool(re.search(_CONFLICT, said))
        answer = "conflict" if is_conflict else ""
        if re.search(_UNKNOWN, said):
            hint = "check the name and the version, and that an earlier step adds its repository"
            hint = self.conflict_hint if is_conflict else hint
            raise Missing("step_failed", complaint(argv[0], status, said, _UNKNOWN), hint, answer=answer)
        hint = self.conflict_hint if is_conflict else "the step's log has all that it said"
        raise AgentError("step_failed", complaint(argv[0], status, said), hint, answer=answer)


def _with_causes(said: str) -> str:
    """Joins each heading to the cause that follows it, as only one line goes into the error."""
    said = re.sub(r"(?m)^(dpkg: error processing .*:)\s+", r"E: \1 ", said)
    said = re.sub(r"(unmet dependencies:)\s+", r"\1 ", said)
    return re.sub(r"\n +- ", "; ", re.sub(r"(?m)^Error:\s+Problem", "Error: Problem", said))
