"""Unpacks an archive into a private tree while it is being downloaded."""

from __future__ import annotations

import contextlib
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, Any, Callable

from agent.aws.arrival import Arrival
from agent.aws.download import Downloaded
from agent.deadline import Deadline
from agent.errors import Stopped
from agent.provision.tree import Tree

NewTree = Callable[[], contextlib.AbstractContextManager[Tree]]
Extract = Callable[[IO[bytes], Tree, Deadline], None]


class Unpacking:
    """Follows the first attempt at the download, in a thread. Leaving the `with` block deletes what is not committed.

    What the thread makes, and any error that it meets, counts only if that same attempt gave the verified archive.
    """

    def __init__(self, new_tree: NewTree, extract: Extract, deadline: Deadline) -> None:
        self._new_tree = new_tree
        self._extract = extract
        self._deadline = deadline
        self._thread_deadline = Deadline(parent=deadline)
        self._thread = ThreadPoolExecutor(1)
        self._trees = contextlib.ExitStack()
        self._followed: Arrival | None = None
        self._unpacked: Future[Tree] | None = None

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
            return self._unpacked.result()

        self._stop_thread()
        self._trees.close()
        return self._unpack(open(fd, "rb", closefd=False), self._deadline)

    def _unpack(self, archive: IO[bytes], deadline: Deadline) -> Tree:
        with archive:
            tree = self._trees.enter_context(self._new_tree())
            self._extract(archive, tree, deadline)
        return tree

    def _stop_thread(self) -> None:
        self._thread_deadline.cancel(Stopped("download_failed", "the archive is no longer wanted"))
        self._thread.shutdown()
