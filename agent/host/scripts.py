"""Turns the text of a script into an argv."""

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
# A file with no #! line that is started by its path, as under flock, is run by plain sh, which goes on after a failure.
# This brings back bash and its options. It ends in no newline, so that every line keeps its number.
_RESTORE_SHELL = '[ -n "${BASH_VERSION-}" ] || exec bash "$0" "$@"; set -e -o pipefail; '


def interpreter_of(script: str) -> list[str]:
    """Read a `#!` line as the kernel does: a program, and at most one argument."""
    first_line, _, _ = script.partition("\n")
    if not first_line.startswith("#!"):
        return []
    return first_line.removeprefix("#!").strip().split(maxsplit=1)


@contextlib.contextmanager
def as_argv(command: str | Sequence[str], user: pwd.struct_passwd | None, layout: Layout) -> Iterator[Sequence[str]]:
    """A script goes in a file: as an argument it would have a size limit, and show in the process list."""
    if not isinstance(command, str):
        yield command
        return

    interpreter: Sequence[str] = interpreter_of(command)
    may_start_itself = _NAMES_ITSELF.search(command) is not None
    if not interpreter:
        interpreter = SHELL
        if may_start_itself:
            command = _RESTORE_SHELL + command

    with contextlib.ExitStack() as stack:
        path = ""
        if may_start_itself:
            # The script must then be where it can be executed. That is only a guess, so a full disk must not stop it.
            with contextlib.suppress(OSError):
                if _is_noexec(layout.runtime):
                    layout.scripts.mkdir(0o711, exist_ok=True)
                    path = stack.enter_context(private_file(command, user, layout, layout.scripts))
        if not path:
            path = stack.enter_context(private_file(command, user, layout))

        # The interpreter is started by name, as /run is often mounted noexec.
        yield [*interpreter, path]


def _is_noexec(directory: Path) -> bool:
    return bool(os.statvfs(directory).f_flag & os.ST_NOEXEC)


@contextlib.contextmanager
def private_file(
    text: str, user: pwd.struct_passwd | None, layout: Layout, directory: Path | None = None
) -> Iterator[str]:
    """Put the text in a temporary file that only that user can read, and give its path."""
    if user and layout.moved:
        # Another user may be unable to reach into a moved root, so the system's temporary directory is used.
        directory = None
    elif directory is None:
        # /run has room when the disk has none.
        directory = layout.runtime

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
