"""Downloads that start before their step. They can only save time: on any doubt the step fetches for itself."""

from __future__ import annotations

import contextlib
import os
import threading
from concurrent import futures
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from agent.aws import s3
from agent.aws.arrival import Arrival
from agent.aws.connection import Aws
from agent.aws.download import download, source_of
from agent.aws.s3_names import Location, Object, is_prefix
from agent.aws.traffic import Priority
from agent.aws.transfer import Downloaded, Follow, Progress
from agent.deadline import POLL_SECONDS, Deadline
from agent.engine.staging import Staging
from agent.errors import Stopped
from agent.steps.prefetched import DOWNLOADS_AT_ONCE, Early

LISTING_SECONDS = 5
_DROPPED = Stopped("download_failed", "no longer wanted")

T = TypeVar("T")


class _Fetched(NamedTuple):
    path: Path
    downloaded: Downloaded
    stat: os.stat_result

    def is_untouched(self) -> bool:
        """A step may have deleted the file, or mounted a copy of half of it in its place."""
        try:
            now = self.path.stat()
        except OSError:
            return False
        return os.path.samestat(now, self.stat) and now.st_ctime_ns == self.stat.st_ctime_ns


@dataclass
class _Job:
    """One early download."""

    source: str | Object
    sha256: str
    stretch: int  # The jobs of one stretch have no step between them that could change their sources.
    began_after: int = 0  # How many steps that may have changed a source had run when the download began.
    renewed_after: int = 0  # The same count, when the job was last checked against its source.
    progress: tuple[int, int] = (0, 0)  # The bytes so far, and in all.
    arrival: Arrival | None = None
    priority: Priority = field(default_factory=Priority)
    deadline: Deadline = field(init=False)
    fetched: futures.Future[_Fetched] = field(init=False)
    version_now: futures.Future[str] | None = None


class Prefetcher:
    def __init__(self, aws: Aws, directory: Path) -> None:
        self._aws = aws
        self._staging = Staging(directory)
        self._downloads = futures.ThreadPoolExecutor(DOWNLOADS_AT_ONCE)
        # These have a pool of their own, so that a step that is due never waits behind the downloads of later ones.
        self._version_checks = futures.ThreadPoolExecutor(DOWNLOADS_AT_ONCE)
        self._jobs: dict[str, dict[str, _Job]] = {}  # By step, and then by source.
        self._stretches: dict[int, list[_Job]] = {}
        self._released: set[str] = set()  # The steps for which it is too late to start a download.
        self._changes = 0  # Counts the steps that may have changed a source.
        self._lock = threading.RLock()

    def expect(self, step: str, url: str, sha256: str, stretch: int) -> None:
        """Start the download that the step will ask for."""
        if is_prefix(url):
            with contextlib.suppress(RuntimeError):  # The pool is closed, or no thread can be started.
                self._downloads.submit(self._expect_prefix, step, Location.parse(url), stretch)
        else:
            self._add(step, _Job(source_of(url), sha256.lower(), stretch))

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
        follow: Follow | None = None,
    ) -> Early | None:
        """The early download, if it is what the source holds now. `version` comes from a fresh listing."""
        with self._lock:
            self._released.add(step)
            job = self._jobs.get(step, {}).pop(url, None)
            if not job:
                return None
            if version is None and job.renewed_after != self._changes:
                # The whole stretch is checked at once, or each of its steps would wait for a round trip.
                for neighbour in self._stretches[job.stretch]:
                    self._renew(neighbour)

        early = None
        try:
            with job.priority.due():
                fetched = _collect(job, deadline, progress, version, follow)
            if fetched:
                early = self._hand_over(job, fetched)
        finally:
            if early is None:
                self._drop(job)
        return early

    def release(self, step: str) -> None:
        """The step is over. What it did not take is deleted."""
        with self._lock:
            self._released.add(step)
            for job in self._jobs.pop(step, {}).values():
                self._drop(job)

    def close(self) -> None:
        self._staging.close()
        for pool in (self._downloads, self._version_checks):
            pool.shutdown(wait=False, cancel_futures=True)

    def _expect_prefix(self, step: str, prefix: Location, stretch: int) -> None:
        # A fresh listing confirms these objects, so they get a stretch that no single download shares.
        own_stretch = -1 - stretch
        deadline = self._staging.lease.at_most(LISTING_SECONDS)
        for key in s3.list_objects(self._aws, prefix, deadline):
            self._add(step, _Job(Object(prefix.bucket, key), sha256="", stretch=own_stretch))

    def _add(self, step: str, job: _Job) -> None:
        with self._lock, contextlib.suppress(RuntimeError):
            if step not in self._released:
                self._start(job)
                self._jobs.setdefault(step, {})[str(job.source)] = job
                self._stretches.setdefault(job.stretch, []).append(job)

    def _start(self, job: _Job) -> None:
        job.arrival = None
        deadline = Deadline(parent=self._staging.lease)
        try:
            job.fetched = self._downloads.submit(self._download, job, deadline)
        except RuntimeError:
            deadline.cancel(_DROPPED)  # The download is queued even so.
            raise
        job.deadline = deadline
        job.began_after = self._changes
        job.renewed_after = self._changes

    def _hand_over(self, job: _Job, fetched: _Fetched) -> Early | None:
        is_still_staged = self._staging.hand_over(fetched.path)
        if not is_still_staged or not fetched.is_untouched():
            return None
        job.deadline.cancel(_DROPPED)
        return Early(fetched.path, fetched.downloaded)

    def _renew(self, job: _Job) -> None:
        """Check a job against its source, as a step may have changed that."""
        if job.deadline.stopped():
            return
        job.renewed_after = self._changes
        job.version_now = None

        bytes_so_far, _ = job.progress
        has_received_anything = bytes_so_far > 0 or _result(job.fetched) is not None
        with contextlib.suppress(RuntimeError):  # The pool is closed, or no thread can be started.
            if not has_received_anything:  # The source may have been out of reach until now.
                self._drop(job)
                self._start(job)
            elif isinstance(job.source, Object) and not job.sha256:
                job.version_now = self._version_checks.submit(self._current_version, job.source, job.deadline)

    def _current_version(self, source: Object, deadline: Deadline) -> str:
        reply = self._aws.call("s3", "head_object", deadline, **s3.request_for(source))
        return s3.version_of(reply)

    def _download(self, job: _Job, deadline: Deadline) -> _Fetched:
        deadline.check()
        path, fd = self._staging.create()

        def note_progress(done: int, total: int) -> None:
            job.progress = (done, total)
            self._staging.reserve(path, max(done, total))

        def note_arrival(arrival: Arrival) -> None:
            job.arrival = arrival

        try:
            downloaded = download(
                self._aws,
                job.source,
                fd,
                deadline,
                hashed=bool(job.sha256),
                progress=note_progress,
                follow=note_arrival,
                early=job.priority,
            )
            return _Fetched(path, downloaded, os.fstat(fd))
        except BaseException:
            self._staging.delete(path)
            raise
        finally:
            os.close(fd)

    def _drop(self, job: _Job) -> None:
        def delete(future: futures.Future[_Fetched]) -> None:
            fetched = _result(future)
            if fetched:
                self._staging.delete(fetched.path)

        job.deadline.cancel(_DROPPED)
        job.fetched.add_done_callback(delete)


def _collect(
    job: _Job, deadline: Deadline, progress: Progress | None, version: str | None, follow: Follow | None
) -> _Fetched | None:
    """Wait for the download, and return it if it is known to be what the source holds now."""
    had_not_begun = job.fetched.cancel()
    if had_not_begun:  # Others may be ahead of it, so the step is quicker by itself.
        return None

    awaited: list[futures.Future[Any]] = [job.fetched]
    if job.version_now:
        awaited.append(job.version_now)
    while futures.wait(awaited, POLL_SECONDS).not_done:
        deadline.check()
        if progress:
            progress(*job.progress)
        if follow and job.arrival:
            follow(job.arrival)

    fetched = _result(job.fetched)
    if fetched and _is_current(job, fetched.downloaded, version):
        return fetched
    return None


def _is_current(job: _Job, downloaded: Downloaded, listed_version: str | None) -> bool:
    if listed_version is not None:
        return downloaded.version == listed_version
    if job.began_after == job.renewed_after:  # No step can have changed the source since the download began.
        return True
    if job.sha256:
        return downloaded.sha256 == job.sha256
    if not downloaded.version or job.version_now is None:
        return False
    return downloaded.version == _result(job.version_now)


def _result(future: futures.Future[T]) -> T | None:
    """The future's result, or None unless it has ended well."""
    if not future.done() or future.cancelled() or future.exception():
        return None
    return future.result()
