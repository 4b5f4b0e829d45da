"""Unpacks an archive into a private tree while it is being downloaded."""

from __future__ import annotations

import contextlib
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, Any, Callable

from agent.aws.arrival import Arrival
from agent.aws.transfer import Downloaded
from agent.deadline import POLL_SECONDS, Deadline
from agent.errors import Stopped
from agent.provision.archives import BeforeWrite
from agent.provision.tree import Tree

# A few bytes can unpack to any size. Until its digest is checked, an archive may take only this much.
UNVERIFIED_SHARE_OF_FREE_SPACE = 0.1
MOST_UNVERIFIED_ENTRIES = 50_000  # Each takes memory.
_ENTRY_BYTES = 4096  # An entry takes about a block of the disk, however small it is.

NewTree = Callable[[], contextlib.AbstractContextManager[Tree]]
Extract = Callable[[IO[bytes], Tree, Deadline, BeforeWrite], None]


class Unpacking:
    """Follows the first attempt at the download, in a thread. Leaving the `with` block deletes what is not committed.

    What the thread makes, and any error that it meets, counts only if that same attempt gave the verified archive.
    """

    def __init__(self, new_tree: NewTree, extract: Extract, deadline: Deadline, *, has_digest: bool) -> None:
        self._new_tree = new_tree
        self._extract = extract
        self._deadline = deadline
        self._thread_deadline = Deadline(parent=deadline)
        self._thread = ThreadPoolExecutor(1)
        self._trees = contextlib.ExitStack()
        self._followed: Arrival | None = None
        self._unpacked: Future[Tree] | None = None
        self._is_trusted = threading.Event()
        if not has_digest:
            self._is_trusted.set()

    def __enter__(self) -> Unpacking:
        return self

    def __exit__(self, *error: Any) -> None:
        self._stop_thread()
        self._trees.__exit__(*error)

    def follow(self, arrival: Arrival) -> None:
        if self._followed:
            return
        archive = arrival.open(self._thread_deadline)
        if archive is None:
            return
        self._followed = arrival
        with contextlib.suppress(RuntimeError):  # The machine may have no thread to spare.
            self._unpacked = self._thread.submit(self._unpack, archive, self._thread_deadline)

    def finish(self, downloaded: Downloaded, fd: int) -> Tree:
        """Return the tree of a download that is whole and verified, and is in `fd`."""
        if self._unpacked and downloaded.arrival is self._followed:
            self._is_trusted.set()
            return self._unpacked.result()

        self._stop_thread()
        self._trees.close()
        self._is_trusted.set()
        return self._unpack(open(fd, "rb", closefd=False), self._deadline)

    def _unpack(self, archive: IO[bytes], deadline: Deadline) -> Tree:
        with archive:
            tree = self._trees.enter_context(self._new_tree())
            allowance = _Allowance(tree, self._is_trusted, deadline)
            self._extract(archive, tree, deadline, allowance.spend)
        return tree

    def _stop_thread(self) -> None:
        self._thread_deadline.cancel(Stopped("download_failed", "the archive is no longer wanted"))
        self._thread.shutdown()


class _Allowance:
    """Holds the unpacking back, once it has taken its share, until the archive is trusted."""

    def __init__(self, tree: Tree, is_trusted: threading.Event, deadline: Deadline) -> None:
        self._tree = tree
        self._is_trusted = is_trusted
        self._deadline = deadline
        self._bytes_left = tree.free_bytes() * UNVERIFIED_SHARE_OF_FREE_SPACE

    def spend(self, byte_count: int) -> None:
        self._bytes_left -= byte_count
        entry_count = self._tree.entry_count()
        has_room = entry_count * _ENTRY_BYTES <= self._bytes_left
        if has_room and entry_count <= MOST_UNVERIFIED_ENTRIES:
            return
        while not self._is_trusted.wait(POLL_SECONDS):
            self._deadline.check()
