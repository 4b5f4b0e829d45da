"""Printing that cannot change a command's exit code."""

from __future__ import annotations

from agent.redaction import SECRETS
from agent.terminal import STDERR, STDOUT, printable
from agent.writing import write_all


def say(text: str, *, fd: int = STDOUT, end: str = "\n") -> bool:
    """Print the text as it is. Return whether anyone is still reading."""
    try:
        write_all(fd, (text + end).encode("utf-8", "replace"))
    except OSError:
        return False
    return True


def say_masked(text: str, *, fd: int = STDERR) -> None:
    """Print text that may hold a secret, or someone else's control characters."""
    say(printable(SECRETS.mask(text)), fd=fd)
