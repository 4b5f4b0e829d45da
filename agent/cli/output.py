"""Printing that cannot change a command's exit code."""

from __future__ import annotations

import os


def say(text: str, *, fd: int = 1, end: str = "\n") -> bool:
    """Tells whether anyone is still reading."""
    data = (text + end).encode("utf-8", "replace")
    try:
        while data:
            data = data[os.write(fd, data) :]
    except OSError:
        return False
    return True


def tell(text: str, *, fd: int = 2) -> None:
    """For text that may hold a secret, or someone else's control characters."""
    from agent.redaction import SECRETS
    from agent.terminal import printable

    say(printable(SECRETS.mask(text)), fd=fd)
