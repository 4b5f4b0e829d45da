"""A package as it is asked for, and as it is installed."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

# No "-" first, where it would be an option, nor last, where it tells apt to remove the package.
_NAMED = re.compile(r"(@?\w(?:[\w.+:-]*[\w+])?)(?:=(\w(?:[\w.+:~^*-]*[\w+~*])?))?", re.ASCII)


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
    forms = (version, version.partition(":")[2] or version)
    return not pin or any(fnmatch.fnmatchcase(cut, pin) for form in forms for cut in (form, form.rsplit("-", 1)[0]))


def lacking(wanted: Sequence[Package], installed: Collection[Installed]) -> list[Package]:
    return [package for package in wanted if not any(have.satisfies(package) for have in installed)]
