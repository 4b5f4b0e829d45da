"""What every package manager can do, and how its errors are read."""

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
    r"|\[Errno 2\] No such file or directory"  # Another dnf has cleaned the cache under this one.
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
        self.tools = tools
        self.name = name
        self.distrusts_index = False

    def installed(self) -> set[Installed]:
        raise NotImplementedError

    def install(self, missing: Sequence[Package], kept: Sequence[Package]) -> None:
        """`kept` are the other packages that were asked for. They are there, and must be there afterwards."""
        raise NotImplementedError

    def providers(self, name: str) -> set[Installed]:
        """Return the installed packages that answer to this name besides their own."""
        return set()

    def offers(self, name: str) -> bool:
        """Tell whether a repository has a package of this very name."""
        return True

    def automatic(self) -> set[Installed]:
        """Return the packages that came as dependencies, and that an autoremove may take."""
        return set()

    def mark_wanted(self, packages: Sequence[Installed]) -> None:
        raise NotImplementedError

    def unfinished(self) -> dict[str, str]:
        """Return, by name, the state of each package whose installation was cut off or failed."""
        return {}

    def index_is_fresh(self) -> bool:
        return True

    def refresh(self) -> None:
        pass

    def identified(self, package: Package) -> Package:
        """Fill in the name and the version of a package that is given as a file."""
        if not package.file:
            return package
        if not os.path.isfile(package.file):
            raise AgentError("step_failed", f"there is no file {package.file}", "fetch it in an earlier step")
        if package.file.endswith((".deb", ".rpm")) and not package.file.endswith(self.suffix):
            raise AgentError("step_failed", f"{self.name} cannot install {package.file}", f"use a {self.suffix} file")
        name, version = self.tools.read(*self.describe_file, package.file).split()
        return Package(name, version, package.file)

    def call(self, *argv: str, must_not_say: str = "") -> None:
        """Run a command that changes the host. It has failed, whatever its status, if it prints `must_not_say`."""
        status, output = self.tools.attempt(*argv, env=self.env)
        printed_failure = must_not_say and re.search(must_not_say, output)
        if status != 0 or printed_failure:
            raise self._error(argv[0], status, _with_causes(output))

    def _error(self, program: str, status: int, output: str) -> AgentError:
        if re.search(_LOCKED, output) and "Permission denied" not in output:
            hint = "another program is installing packages: raise the timeout, or turn it off in the image"
            return Transient("step_failed", complaint(program, status, output, _LOCKED), hint, answer="lock")
        if re.search(_MIRROR, output):
            hint = "check the route to the repository, and the proxy in env"
            return Transient("step_failed", complaint(program, status, output, _MIRROR), hint, answer="mirror")

        if re.search(_UNKNOWN, output):
            error_type: type[AgentError] = Missing
            message = complaint(program, status, output, _UNKNOWN)
            hint = "check the name and the version, and that an earlier step adds its repository"
        else:
            error_type = AgentError
            message = complaint(program, status, output)
            hint = "the step's log has all that it said"

        if re.search(_CONFLICT, output):
            return error_type("step_failed", message, self.conflict_hint, answer="conflict")
        return error_type("step_failed", message, hint)


def _with_causes(output: str) -> str:
    """Join each heading to the cause that follows it, as only one line goes into the error."""
    output = re.sub(r"(?m)^(dpkg: error processing .*:)\s+", r"E: \1 ", output)
    output = re.sub(r"(unmet dependencies:)\s+", r"\1 ", output)
    output = re.sub(r"(?m)^Error:\s+Problem", "Error: Problem", output)
    return re.sub(r"\n +- ", "; ", output)
