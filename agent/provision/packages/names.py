"""A package as it is asked for, and as it is installed."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

# A name may not start with "-", which makes it an option, nor end with one, which tells apt to remove the package.
_NAME = r"@?\w(?:[\w.+:-]*[\w+])?"
_VERSION = r"\w(?:[\w.+:~^*-]*[\w+~*])?"
_NAME_AND_VERSION = re.compile(rf"(?P<name>{_NAME})(?:=(?P<version>{_VERSION}))?", re.ASCII)


class Package(NamedTuple):
    name: str
    version: str = ""  # If it is empty, any version will do.
    file: str = ""

    @classmethod
    def parse(cls, text: str) -> Package:
        """Read a name, a name=version or the path of a file. Raise ValueError for anything else."""
        if text.endswith((".deb", ".rpm")):
            if not text.startswith("/"):
                raise ValueError(f'"{text}" must be an absolute path; get a remote file with a fetch step first')
            return cls("", file=text)

        match = _NAME_AND_VERSION.fullmatch(text)
        if not match:
            raise ValueError(f'"{text}" is not a package: write nginx, nginx=1.24.0 or /opt/app.deb, several as a list')
        return cls(match["name"], match["version"] or "")

    def __str__(self) -> str:
        return f"{self.name}={self.version}" if self.version else self.name


class Installed(NamedTuple):
    name: str
    arch: str
    version: str

    def satisfies(self, wanted: Package) -> bool:
        names = (self.name, f"{self.name}:{self.arch}", f"{self.name}.{self.arch}")
        return wanted.name in names and fits(self.version, wanted.version)


def fits(version: str, pin: str) -> bool:
    """A pin may leave out the epoch and the distribution's release, so that one pin serves every manager."""
    if not pin:
        return True

    without_epoch = version.partition(":")[2] or version
    for form in (version, without_epoch):
        without_release = form.rsplit("-", 1)[0]
        if fnmatch.fnmatchcase(form, pin) or fnmatch.fnmatchcase(without_release, pin):
            return True
    return False


def lacking(wanted: Sequence[Package], installed: Collection[Installed]) -> list[Package]:
    missing = []
    for package in wanted:
        if not any(candidate.satisfies(package) for candidate in installed):
            missing.append(package)
    return missing
