"""A network that holds only loopback, shared by a test, its simulated AWS and its container."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .commands import host

CLONE_NEWNET = 0x40000000


@contextmanager
def private_network() -> Iterator[Path]:
    """Moves this thread, and so all that it starts, to a new network namespace, and yields its path."""
    libc = ctypes.CDLL(None, use_errno=True)  # os.unshare and os.setns came only with Python 3.12.
    namespace = Path(f"/proc/{os.getpid()}/task/{threading.get_native_id()}/ns/net")
    with namespace.open("rb") as original:
        _check(libc.unshare(CLONE_NEWNET))
        try:
            host("ip", "link", "set", "lo", "up")
            yield namespace
        finally:
            _check(libc.setns(original.fileno(), CLONE_NEWNET))


def _check(result: int) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
