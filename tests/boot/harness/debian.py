"""A Debian root with systemd and cloud-init, and no agent."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from .cache import cached
from .commands import host

BUILD_SECONDS = 1500
OPTIONS = (
    "--variant=minbase",
    # Merges /usr without installing Perl to do it.
    "--hook-dir=/usr/share/mmdebstrap/hooks/merged-usr",
    "--dpkgopt=force-unsafe-io",
    "--dpkgopt=path-exclude=/usr/share/doc/*",
    "--dpkgopt=path-exclude=/usr/share/locale/*",
    "--dpkgopt=path-exclude=/usr/share/man/*",
)


class Debian(NamedTuple):
    suite: str
    python: str
    packages: tuple[str, ...]

    def __str__(self) -> str:
        return self.suite

    def plus(self, *packages: str) -> Debian:
        return self._replace(packages=(*self.packages, *packages))

    def root(self) -> Path:
        def build(root: Path) -> None:
            # In a mount namespace of its own, so that an interrupted build leaves nothing mounted.
            include = f"--include={','.join(self.packages)}"
            host("unshare", "--mount", "mmdebstrap", *OPTIONS, include, self.suite, root, timeout=BUILD_SECONDS)

        return cached("debian", (self.suite, OPTIONS, self.packages), build)


DEBIAN_12 = Debian(
    "bookworm",
    "3.11",
    ("cloud-init", "dbus", "e2fsprogs", "mdadm", "procps", "python3-systemd", "python3-venv", "systemd-sysv"),
)
# Its cloud-init is one process. It also holds dnf and needrestart, which saves building an image for each.
DEBIAN_13 = Debian(
    "trixie",
    "3.13",
    ("cloud-init", "createrepo-c", "dbus", "dnf", "needrestart", "procps", "python3-systemd", "rpm", "systemd-sysv"),
)
DEBIAN_12_WITH_KERNEL = DEBIAN_12.plus("linux-image-cloud-amd64", "udev", "xfsprogs")
