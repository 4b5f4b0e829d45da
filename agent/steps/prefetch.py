"""Downloads that start before their step. They can only save time: on any doubt the step fetches for itself."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import threading
from concurrent import futures
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from agent.aws import s3
from agent.aws.connection import Aws
from agent.aws.download import Downloaded, Progress, download
from agent.deadline import POLL_SECONDS, Deadline
from agent.errors import Stopped

DOWNLOADS_AT_ONCE = 16
_DROPPED = Stopped("download_failed", "no longer wanted")


class Early(NamedTuple):
    path: Path
    downloaded: Downloaded


@dataclass
class _Job:
    url: str
    sha256: str
    stretch: int  # jobs of one stretch have no step between them that could change their sources
    deadline: Deadline
    seen_changes: int = 0
    progress: tuple[int, int] = (0, 0)
    future: futures.Future[Early] = None  # type: ignore[assignment]


class Prefetcher:
    def __init__(self, aws: Aws, directory: Path) -> None:
        self._aws, self._directory = aws, directory
        self._pool = futures.ThreadPoolExecutor(DOWNLOADS_AT_ONCE)
        self._open = Deadline()
        self._jobs: dict[str, dict[str, _Job]] = {}
        self._stretches: dict[int, list[_Job]] = {}
        self._released: set[str] = set()
        self._numbers = itertools.count()
        self._changes = 0
        self._room = -1
        self._lock = threading.RLock()

    def expect(self, step: str, url: str, sha256: str, stretch: int) -> None:
        with self._lock, contextlib.suppress(OSError):
            if self._open.stopped() or step in self._released:
                return
            if self._room < 0:
                shutil.rmtree(self._directory, ignore_errors=True)
                self._directory.mkdir(0o700, parents=True)
                # Half at most: the steps need room too, and the target may be a larger disk that is not mounted yet.
                self._room = shutil.disk_usage(self._directory).free // 2
            if url.startswith("s3://") and url.endswith("/"):
                self._pool.submit(self._expect_prefix, step, s3.Location.parse(url), stretch)
                return
            job = _Job(url, sha256.lower(), stretch, Deadline(parent=self._open), self._changes)
            job.future = self._pool.submit(self._download, job, job.deadline)
            self._jobs.setdefault(step, {})[url] = job
            self._stretches.setdefault(stretch, []).append(job)

    def sources_may_have_changed(self) -> None:
        """A step has run that could have written an object or opened the network."""
        self._changes += 1

    def take(
        self,
        step: str,
        url: str,
        deadline: Deadline,
        progress: Progress | None = None,
        version: str | None = None,
    ) -> Early | None:
        """The source as it is now, if that was fetched. `version` comes from a fresh listing."""
        with self._lock:
            self._released.add(step)
            job = self._jobs.get(step, {}).pop(url, None)
            if job and version is None and job.seen_changes != self._changes:
                for neighbour in self._stretches[job.stretch]:  # all together, not one round trip a step
                    self._renew(neighbour)
        if not job:
            return None
        try:
            if not job.progress[0] and job.future.cancel():  # it had not begun, and others may be ahead of it
                return None
            while not futures.wait([job.future], POLL_SECONDS).done:
                deadline.check()
                if progress:
                    progress(*job.progress)
        finally:
            job.deadline.cancel(_DROPPED)
        if job.future.exception():
            return None
        early = job.future.result()
        return early if version in (None, early.downloaded.version) else None

    def release(self, step: str) -> None:
        """The step is over. What it did not take is deleted."""
        with self._lock:
            self._released.add(step)
            for job in self._jobs.pop(step, {}).values():
                job.deadline.cancel(_DROPPED)
                job.future.add_done_callback(_discard)

    def close(self) -> None:
        with self._lock:
            self._open.cancel(_DROPPED)
            self._pool.shutdown(wait=False, cancel_futures=True)
            shutil.rmtree(self._directory, ignore_errors=True)

    def _expect_prefix(self, step: str, prefix: s3.Location, stretch: int) -> None:
        for key in s3.list_objects(self._aws, prefix, self._open.at_most(5)):
            self.expect(step, str(prefix._replace(key=key)), "", -1 - stretch)

    def _renew(self, job: _Job) -> None:
        if job.deadline.stopped():
            return
        earlier, job.seen_changes = job.future, self._changes
        if earlier.done() or job.progress[0]:
            job.future = self._pool.submit(self._confirm, job, earlier)
        else:  # it may be knocking at a door that was shut until now
            job.deadline.cancel(_DROPPED)
            earlier.add_done_callback(_discard)
            job.deadline = Deadline(parent=self._open)
            job.future = self._pool.submit(self._download, job, job.deadline)

    def _confirm(self, job: _Job, earlier: futures.Future[Early]) -> Early:
        if not earlier.exception():
            got = earlier.result().downloaded
            if job.sha256:
                if got.sha256 == job.sha256:
                    return earlier.result()
            elif job.url.startswith("s3://"):
                request = s3.Location.parse(job.url).request()
                if got.version and got.version == s3.version_of(
                    self._aws.call("s3", "head_object", job.deadline, **request)
                ):
                    return earlier.result()
            _discard(earlier)
        return self._download(job, job.deadline)

    def _download(self, job: _Job, deadline: Deadline) -> Early:
        deadline.check()
        path, reserved = self._directory / str(next(self._numbers)), 0

        def note(done: int, total: int) -> None:
            nonlocal reserved
            job.progress = (done, total)
            if max(done, total) > reserved:
                with self._lock:
                    if max(done, total) - reserved > self._room:
                        raise _DROPPED
                    self._room -= max(done, total) - reserved
                    reserved = max(done, total)

        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            return Early(
                path,
                download(self._aws, job.url, fd, deadline, hashed=bool(job.sha256), progress=note, eager=True),
            )
        except BaseException:
            path.unlink(missing_ok=True)
            raise
        finally:
            os.close(fd)


def _discard(future: futures.Future[Early]) -> None:
    if not future.cancelled() and not future.exception():
        future.result().path.unlink(missing_ok=True)
