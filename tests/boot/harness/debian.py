"""A Debian root with systemd and cloud-init, and no agent."""

from __future__ import annotations

from pathlib import Path

from .cache import cached
from .commands import host

SUITE = "bookworm"
PYTHON = "3.11"
PACKAGES = (
    "cloud-init",
    "dbus",
    "e2fsprogs",
    "mdadm",
    "procps",
    "python3-systemd",
    "python3-venv",
    "systemd-sysv",
)
KERNEL_PACKAGES = ("linux-image-cloud-amd64", "udev", "xfsprogs")

OPTIONS = (
    "--variant=minbase",
    # Merges /usr without installing Perl to do it.
    "--hook-dir=/usr/share/mmdebstrap/hooks/merged-usr",
    "--dpkgopt=force-unsafe-io",
    "--dpkgopt=path-exclude=/usr/share/doc/*",
    "--dpkgopt=path-exclude=/usr/share/locale/*",
    "--dpkgopt=path-exclude=/usr/share/man/*",
)


def debian_root(packages: tuple[str, ...]) -> Path:
    def build(root: Path) -> None:
        # In a mount namespace of its own, so that an interrupted build leaves nothing mounted.
        host("unshare", "--mount", "mmdebstrap", *OPTIONS, f"--include={','.join(packages)}", SUITE, root)

    return cached("debian", (SUITE, OPTIONS, packages), build)
