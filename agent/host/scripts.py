"""Shell text to an argv."""

from __future__ import annotations

import contextlib
import os
import pwd
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from agent.host.layout import Layout

SHELL = ("bash", "-e", "-o", "pipefail")
_NAMES_ITSELF = re.compile(r"\$\{?0|BASH_SOURCE|__file__|argv\[0\]")


def interpreter_of(script: str) -> list[str]:
    """As the kernel reads a `#!` line: a program, and at most one argument."""
    first_line = script.partition("\n")[0]
    return first_line[2:].strip().split(None, 1) if first_line.startswith("#!") else []


@contextlib.contextmanager
def as_argv(command: str | Sequence[str], user: pwd.struct_passwd | None, layout: Layout) -> Iterator[Sequence[str]]:
    """A script goes in a file: as an argument it would have a size limit, and show in the process list."""
    if not isinstance(command, str):
        yield command
        return
    with contextlib.ExitStack() as stack:
        path = ""
        if _NAMES_ITSELF.search(command):
            # It may start itself again, as under flock. A full disk must not stop a script that does not.
            with contextlib.suppress(OSError):
                if _is_noexec(layout.runtime):
                    layout.scripts.mkdir(0o711, exist_ok=True)
                    path = stack.enter_context(private_file(command, user, layout, layout.scripts))
        path = path or stack.enter_context(private_file(command, user, layout))
        # The interpreter is started by name, as /run is often mounted noexec.
        yield [*(interpreter_of(command) or SHELL), path]


def _is_noexec(directory: Path) -> bool:
    return bool(os.statvfs(directory).f_flag & os.ST_NOEXEC)


@contextlib.contextmanager
def private_file(
    text: str, user: pwd.struct_passwd | None, layout: Layout, directory: Path | None = None
) -> Iterator[str]:
    # /run has room when the disk has none. Another user may be unable to reach into a moved root.
    directory = None if user and layout.moved else directory or layout.runtime
    fd, path = tempfile.mkstemp(prefix="script-", dir=directory)
    try:
        with open(fd, "wb") as file:
            file.write(text.encode("utf-8", "surrogateescape"))
            os.fchmod(fd, 0o700)
            if user and os.geteuid() == 0:
                os.fchown(fd, user.pw_uid, -1)
        yield path
    finally:
        with contextlib.suppress(OSError):
            os.unlink(path)
