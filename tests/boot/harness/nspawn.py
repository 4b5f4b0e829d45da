"""Starting systemd-nspawn."""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .cgroups import own_cgroup

# The host need not run systemd, and lends the guest none of its settings.
OPTIONS = ("--register=no", "--keep-unit", "--link-journal=no", "--resolv-conf=off", "--timezone=off")


@contextmanager
def nspawn(root: Path) -> Iterator[list[str]]:
    """Yields the start of a command line, for a container that ends if the calling thread dies."""
    name = f"bootstrap-test-{secrets.token_hex(4)}"
    with own_cgroup(name) as in_cgroup:
        command = ["systemd-nspawn", "--quiet", *OPTIONS, f"--machine={name}", f"--directory={root}"]
        # A sync in the guest would wait for all of the host's disks.
        yield [*in_cgroup, "env", "SYSTEMD_SUPPRESS_SYNC=1", "setpriv", "--pdeathsig=TERM", *command]
    with suppress(OSError):  # nspawn leaves this behind where /run is not a tmpfs.
        Path("/run/systemd/nspawn/propagate", name).rmdir()
