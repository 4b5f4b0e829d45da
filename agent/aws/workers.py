"""Threads that fetch the parts of an object, or the objects of a prefix, as many at once as there are slots for."""

from __future__ import annotations

import threading
from typing import Callable

from agent.aws import traffic
from agent.deadline import POLL_SECONDS, Deadline
from agent.errors import Stopped


class Workers:
    """Calls `job` with each number below `count`, in order. Once the `with` block is left, no job runs any more.

    The first `without_slot` threads need no slot. Leaving the block cancels `deadline`, which the jobs must obey.
    """

    def __init__(
        self,
        job: Callable[[int], None],
        count: int,
        priority: traffic.Priority,
        deadline: Deadline,
        *,
        without_slot: int,
    ) -> None:
        self.finished_count = 0
        self._job = job
        self._count = count
        self._priority = priority
        self._deadline = deadline
        self._without_slot = without_slot
        self._slots = traffic.SLOTS
        self._threads: list[threading.Thread] = []
        self._claimed_count = 0
        self._failure: BaseException | None = None
        self._has_news = threading.Event()
        self._lock = threading.Lock()

    def __enter__(self) -> Workers:
        return self

    def __exit__(self, *_: object) -> None:
        self._deadline.cancel(Stopped("download_failed", "another part of the download failed"))
        for thread in self._threads:
            thread.join()

    def supervise(self) -> None:
        """Raise a job's failure, and start the threads that there is room for. Call this again and again."""
        while not self._failure and self._claimed_count < self._count:
            has_started = self._start_thread()
            if not has_started:
                break
        if self._failure:
            raise self._failure

    def wait(self) -> None:
        """Wait a moment, or until a job has ended or has called `wake`."""
        self._has_news.wait(POLL_SECONDS)
        self._has_news.clear()

    def wake(self) -> None:
        self._has_news.set()

    def _start_thread(self) -> bool:
        needs_slot = len(self._threads) >= self._without_slot
        if needs_slot and not self._slots.take(self._priority):
            return False

        thread = threading.Thread(target=self._work, args=[needs_slot], daemon=True)
        try:
            thread.start()
        except RuntimeError:
            # The machine has no thread to spare, so those that are running have to do.
            if needs_slot:
                self._slots.release(self._priority)
            if not self._threads:
                raise
            return False
        self._threads.append(thread)
        return True

    def _work(self, has_slot: bool) -> None:
        try:
            while (number := self._claim()) is not None:
                self._job(number)
                self._note_finished()
                if has_slot and self._slots.is_over_limit(self._priority):
                    return
        except BaseException as error:
            with self._lock:
                self._failure = self._failure or error
        finally:
            if has_slot:
                self._slots.release(self._priority)
            self.wake()

    def _claim(self) -> int | None:
        """Return the number of the next job, or None if none is left."""
        self._deadline.check()
        with self._lock:
            number = self._claimed_count
            if number == self._count:
                return None
            self._claimed_count += 1
            return number

    def _note_finished(self) -> None:
        with self._lock:
            self.finished_count += 1
        self.wake()
