"""Downloads that start before their step. They can only save time: on any doubt the step fetches for itself."""

from __future__ import annotations

import contextlib
import os
import threading
from concurrent import futures
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from agent.aws import s3
from agent.aws.connection import Aws
from agent.aws.download import Downloaded, Progress, download, source_of
from agent.aws.s3_names import Location, Object, is_prefix
from agent.aws.traffic import Priority
from agent.deadline import POLL_SECONDS, Deadline
from agent.engine.staging import Staging
from agent.errors import Stopped
from agent.steps.prefetched import DOWNLOADS_AT_ONCE, Early

_DROPPED = Stopped("download_failed", "no longer wanted")


class _Fetched(NamedTuple):
    path: Path
    downloaded: Downloaded
    stat: os.stat_result

    def is_untouched(self) -> bool:
        """A step may have deleted it, or mounted a copy of half of it in its place."""
        try:
            now = self.path.stat()
        except OSError:
            return False
        return os.path.samestat(now, self.stat) and now.st_ctime_ns == self.stat.st_ctime_ns


@dataclass
class _Job:
    source: str | Object
    sha256: str
    stretch: int  # jobs of one stretch have no step between them that could change their sources
    began_after: int = 0  # this and the next count the steps that may have changed a source
    renewed_after: int = 0
    progress: tuple[int, int] = (0, 0)
    priority: Priority = field(default_factory=Priority)
    deadline: Deadline = field(init=False)
    fetched: futures.Future[_Fetched] = field(init=False)
    version_now: futures.Future[str] | None = None


class Prefetcher:
    def __init__(self, aws: Aws, directory: Path) -> None:
        self._aws, self._staging = aws, Staging(directory)
        self._downloads = futures.ThreadPoolExecutor(DOWNLOADS_AT_ONCE)
        # Apart, so that a step that is due never waits in line behind the downloads of later ones.
        self._looks = futures.ThreadPoolExecutor(DOWNLOADS_AT_ONCE)
        self._jobs: dict[str, dict[str, _Job]] = {}
        self._stretches: dict[int, list[_Job]] = {}
        self._released: set[str] = set()
        self._changes = 0
        self._lock = threading.RLock()

    def expect(self, step: str, url: str, sha256: str, stretch: int) -> None:
        if is_prefix(url):
            with contextlib.suppress(RuntimeError):  # closed, or no thread can be started
                self._downloads.submit(self._expect_prefix, step, Location.parse(url), stretch)
        else:
            self._add(step, _Job(source_of(url), sha256.lower(), stretch))

    def sources_may_have_changed(self) -> None:
        """A step has run that could have written an object or opened the network."""
        self._changes += 1

    def take(
        self, step: str, url: str, deadline: Deadline, progress: Progress | None = None, version: str | None = None
    ) -> Early | None:
        """The source as it is now, if that was fetched. `version` comes from a fresh listing."""
        with self._lock:
            self._released.add(step)
            job = self._jobs.get(step, {}).pop(url, None)
            if not job:
                return None
            if version is None and job.renewed_after != self._changes:
                for neighbour in self._stretches[job.stretch]:  # all together, not one round trip a step
                    self._renew(neighbour)
        try:
            with job.priority.due():
                fetched = _collect(job, deadline, progress, version)
            if fetched and self._staging.hand_over(fetched.path) and fetched.is_untouched():
                job.deadline.cancel(_DROPPED)
                return Early(fetched.path, fetched.downloaded)
        except BaseException:
            self._drop(job)
            raise
        self._drop(job)
        return None

    def release(self, step: str) -> None:
        """The step is over. What it did not take is deleted."""
        with self._lock:
            self._released.add(step)
            for job in self._jobs.pop(step, {}).values():
                self._drop(job)

    def close(self) -> None:
        self._staging.close()
        for pool in (self._downloads, self._looks):
            pool.shutdown(wait=False, cancel_futures=True)

    def _expect_prefix(self, step: str, prefix: Location, stretch: int) -> None:
        for key in s3.list_objects(self._aws, prefix, self._staging.lease.at_most(5)):
            self._add(step, _Job(Object(prefix.bucket, key), "", -1 - stretch))

    def _add(self, step: str, job: _Job) -> None:
        with self._lock, contextlib.suppress(RuntimeError):
            if step not in self._released:
                self._start(job)
                self._jobs.setdefault(step, {})[str(job.source)] = job
                self._stretches.setdefault(job.stretch, []).append(job)

    def _start(self, job: _Job) -> None:
        deadline = Deadline(parent=self._staging.lease)
        try:
            job.fetched = self._downloads.submit(self._download, job, deadline)
        except RuntimeError:
            deadline.cancel(_DROPPED)  # it is queued even so
            raise
        job.deadline = deadline
        job.began_after = job.renewed_after = self._changes

    def _renew(self, job: _Job) -> None:
        if job.deadline.stopped():
            return
        job.renewed_after, job.version_now = self._changes, None
        with contextlib.suppress(RuntimeError):
            if not (job.progress[0] or _result(job.fetched)):  # it may be knocking at a door that was shut until now
                self._drop(job)
                self._start(job)
            elif isinstance(job.source, Object) and not job.sha256:
                job.version_now = self._looks.submit(self._look, job.source, job.deadline)

    def _look(self, source: Object, deadline: Deadline) -> str:
        return s3.version_of(self._aws.call("s3", "head_object", deadline, **s3.request_for(source)))

    def _download(self, job: _Job, deadline: Deadline) -> _Fetched:
        deadline.check()
        path, fd = self._staging.create()

        def note(done: int, total: int) -> None:
            job.progress = (done, total)
            self._staging.reserve(path, max(done, total))

        try:
            hashed = bool(job.sha256)
            got = download(self._aws, job.source, fd, deadline, hashed=hashed, progress=note, early=job.priority)
            return _Fetched(path, got, os.fstat(fd))
        except BaseException:
            self._staging.delete(path)
            raise
        finally:
            os.close(fd)

    def _drop(self, job: _Job) -> None:
        def delete(future: futures.Future[_Fetched]) -> None:
            if fetched := _result(future):
                self._staging.delete(fetched.path)

        job.deadline.cancel(_DROPPED)
        job.fetched.add_done_callback(delete)


def _collect(job: _Job, deadline: Deadline, progress: Progress | None, version: str | None) -> _Fetched | None:
    """Wait for the download, and return it if it is known to be what the source holds now."""
    if job.fetched.cancel():  # it had not begun, and others may be ahead of it
        return None
    awaited: list[futures.Future[Any]] = [job.fetched, job.version_now] if job.version_now else [job.fetched]
    while futures.wait(awaited, POLL_SECONDS).not_done:
        deadline.check()
        if progress:
            progress(*job.progress)
    fetched: _Fetched | None = _result(job.fetched)
    if not fetched:
        return None
    got = fetched.downloaded
    if version is not None:
        is_current = got.version == version
    elif job.began_after == job.renewed_after:
        is_current = True
    elif job.sha256:
        is_current = got.sha256 == job.sha256
    else:
        is_current = bool(got.version and job.version_now and got.version == _result(job.version_now))
    return fetched if is_current else None


def _result(future: futures.Future[Any]) -> Any:
    """None unless it has ended well."""
    return future.result() if future.done() and not future.cancelled() and not future.exception() else None
