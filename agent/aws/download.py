"""Downloads from S3 or the web, whole or not at all."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import tempfile
import threading
from collections.abc import Iterator, Mapping
from typing import Any, Callable, NamedTuple

from agent.aws import http, s3
from agent.aws.connection import OUTAGE_SECONDS, Aws
from agent.aws.s3_names import Object
from agent.aws.traffic import PARTS_AT_ONCE, Priority
from agent.deadline import POLL_SECONDS, Deadline
from agent.errors import AgentError, Stopped, Transient
from agent.redaction import public_url
from agent.retry import retry

PART_BYTES = 8 << 20
BLOCK_BYTES = 1 << 20
WEB_OUTAGE_SECONDS = 120
MOST_RESTARTS = 3

Progress = Callable[[int, int], None]


class Downloaded(NamedTuple):
    size: int
    version: str
    sha256: str  # empty unless it was asked for
    encryption: str = ""  # S3's name for it; under some, the ETag is not the object's MD5
    encoding: str = ""  # a web server's Content-Encoding, which has not been undone


def source_of(url: str) -> str | Object:
    return Object.parse(url) if url.startswith("s3://") else url


def download(
    aws: Aws,
    source: str | Object,
    fd: int,
    deadline: Deadline,
    *,
    hashed: bool = False,
    progress: Progress = lambda done, total: None,
    headers: Mapping[str, str] | None = None,
    early: Priority | None = None,
) -> Downloaded:
    """Fill an open file. `progress` may raise to end that. An `early` download gives up if it cannot begin."""
    source, priority = source_of(source) if isinstance(source, str) else source, early or Priority()
    with contextlib.nullcontext() if early else priority.due():
        if isinstance(source, str):
            patience = _Patience(deadline, WEB_OUTAGE_SECONDS)
            attempt = functools.partial(_from_web, source, fd, patience, progress, headers, priority)
            return attempt() if early else retry(attempt, patience.deadline)
        aws.await_role(deadline)
        for _ in range(MOST_RESTARTS):
            try:
                with s3.explained(source):
                    return _ObjectDownload(aws, source, fd, deadline, progress, priority).run(hashed, bool(early))
            except AgentError as error:
                if error.answer != "PreconditionFailed":
                    raise
    raise AgentError("download_failed", f"{source} keeps changing while it is read", "give each build its own key")


class _TooLarge(Exception):
    pass


def download_small(aws: Aws, source: str | Object, most: int, deadline: Deadline) -> tuple[bytes, str]:
    """The content and its version. Of a larger one, just enough to show that it is, and no version."""

    def watch_size(done: int, _total: int) -> None:
        if done > most:
            raise _TooLarge

    with tempfile.TemporaryFile() as file:
        version = ""
        with contextlib.suppress(_TooLarge):
            version = download(aws, source, file.fileno(), deadline, progress=watch_size).version
        return file.read(most + 1), version


def check_digest(url: str, expected: str | None, actual: str) -> None:
    if expected and expected.lower() != actual:
        raise AgentError(
            "checksum_mismatch",
            f"{public_url(url)} has sha256 {actual}, not {expected}",
            "if the file was meant to change, update the digest; otherwise do not trust it",
        )


class _Patience:
    """A bound on an outage, not on a download: getting further than before starts it again."""

    def __init__(self, outer: Deadline, seconds: float) -> None:
        self._seconds, self._furthest = seconds, 0
        self.outer, self.deadline = outer, outer.at_most(seconds)

    def reached(self, position: int) -> None:
        if position > self._furthest:
            self._furthest = position
            self.deadline.reset(self._seconds)


def _from_web(
    url: str, fd: int, patience: _Patience, progress: Progress, headers: Mapping[str, str] | None, priority: Priority
) -> Downloaded:
    os.ftruncate(fd, 0)
    digest, size = hashlib.sha256(), 0
    with http.get(url, patience.outer, headers) as response:
        for chunk in http.chunks(response):
            size = _write_at(fd, chunk, size)
            digest.update(chunk)
            patience.reached(size)
            progress(size, http.content_length(response))
            if http.has_an_end(response):  # or a server that tires of waiting would seem to have finished
                priority.give_way(patience.outer)
    encryption = response.headers.get("x-amz-server-side-encryption", "")
    encoding = response.headers.get("Content-Encoding", "").lower()
    return Downloaded(size, http.version_of(response) or digest.hexdigest(), digest.hexdigest(), encryption, encoding)


class _ObjectDownload:
    """Ranged GETs side by side, all pinned to the ETag of the first. Memory does not grow with the object."""

    def __init__(
        self, aws: Aws, source: Object, fd: int, deadline: Deadline, progress: Progress, priority: Priority
    ) -> None:
        self._aws, self._source, self._fd, self._progress, self._priority = aws, source, fd, progress, priority
        self._request = s3.request_for(source)
        self._deadline = Deadline(parent=deadline)  # our own, so that we can cancel it
        self._etag, self._size = "", 0
        self._received: dict[int, int] = {}  # for each part's start, the position that it has reached
        self._done_bytes = 0
        self._starts: Iterator[int] = iter(())
        self._failure: BaseException | None = None
        self._changed = threading.Condition()

    def run(self, hashed: bool, early: bool) -> Downloaded:
        os.ftruncate(self._fd, 0)
        first = self._open_first() if early else retry(self._open_first, self._deadline.at_most(OUTAGE_SECONDS))
        if self._size <= self._first_length(first):
            self._fetch_part(0, self._size, first)
            digest = self._follow(hashed)
        else:
            digest = self._fetch_side_by_side(first, hashed)
        return Downloaded(self._size, self._etag.strip('"'), digest, first.get("ServerSideEncryption", ""))

    def _open_first(self) -> Any:
        try:
            reply = self._get(Range=f"bytes=0-{PART_BYTES - 1}")
        except AgentError as error:
            if error.answer != "InvalidRange":
                raise
            reply = self._get()  # an empty object has no first byte
        self._etag = reply.get("ETag", "")
        self._size = int(reply.get("ContentRange", "").rpartition("/")[2] or self._first_length(reply))
        return reply

    @staticmethod
    def _first_length(reply: Any) -> int:
        return int(reply.get("ContentLength", 0))

    def _fetch_side_by_side(self, first: Any, hashed: bool) -> str:
        starts = range(self._first_length(first), self._size, PART_BYTES)
        self._starts = iter(starts)
        workers = [
            threading.Thread(target=self._work, args=[first if number == 0 else None], daemon=True)
            for number in range(min(PARTS_AT_ONCE, len(starts) + 1))
        ]
        for worker in workers:
            worker.start()
        try:
            return self._follow(hashed)
        finally:
            # Once this returns, no part writes again: the caller may reuse or close the file.
            self._deadline.cancel(Stopped("download_failed", "another part failed"))
            for worker in workers:
                worker.join()

    def _work(self, first: Any) -> None:
        try:
            if first:
                self._fetch_part(0, self._first_length(first), first)
            while True:
                # The first worker needs no slot, so that no other download can bring this one to a stop.
                with contextlib.nullcontext() if first else self._priority.part_slot(self._deadline):
                    if (start := next(self._starts, None)) is None:
                        return
                    self._fetch_part(start, min(start + PART_BYTES, self._size))
        except BaseException as error:
            with self._changed:
                self._failure = self._failure or error
                self._changed.notify()

    def _fetch_part(self, start: int, end: int, opened: Any = None) -> None:
        """A broken part goes on from the byte where it broke."""
        patience, replies = _Patience(self._deadline, OUTAGE_SECONDS), [opened] if opened else []
        self._received[start] = start

        def attempt() -> None:
            try:
                reply = replies.pop() if replies else self._get_range(self._received[start], end)
                self._read_part(reply, start, end, patience)
            except Transient:
                self._deadline.check()  # a part that was called off has not failed
                raise

        retry(attempt, patience.deadline)

    def _read_part(self, reply: Any, start: int, end: int, patience: _Patience) -> None:
        from agent.aws.refusals import translated

        position = self._received[start]
        with contextlib.closing(reply["Body"]) as body, translated(f"cannot read {self._source}"):
            while block := body.read(BLOCK_BYTES):
                position = _write_at(self._fd, block, position)
                patience.reached(position)
                self._note(start, position)
        if position != end:
            raise Transient("download_failed", f"cannot read {self._source}: the body was cut short")

    def _get_range(self, start: int, end: int) -> Any:
        if start == end:  # only the end of the reply was lost
            return {"Body": open(os.devnull, "rb")}
        # A version cannot change, but for the one called "null", which is put while versioning is off.
        can_change = self._source.version_id in (None, "null")
        pin = {"IfMatch": self._etag} if self._etag and can_change else {}
        reply = self._get(Range=f"bytes={start}-{end - 1}", **pin)
        if not reply.get("ContentRange", "bytes 0-").startswith(f"bytes {start}-"):
            reply["Body"].close()
            raise AgentError("download_failed", f"cannot read {self._source}: the server ignores ranges")
        return reply

    def _get(self, **request: Any) -> Any:
        return self._aws.call("s3", "get_object", self._deadline, **self._request, **request)

    def _note(self, start: int, position: int) -> None:
        with self._changed:
            self._done_bytes += position - self._received[start]
            self._received[start] = position
            self._changed.notify()
        self._progress(self._done_bytes, self._size)
        self._priority.give_way(self._deadline)
        self._deadline.check()

    def _follow(self, hashed: bool) -> str:
        """Wait for the parts in order, hashing each from the page cache as it arrives."""
        digest, part, position, flushed = hashlib.sha256(), 0, 0, 0
        while position < self._size:
            with self._changed:
                while (ready := self._received.get(part, part)) == position:
                    if position > part and position in self._received:
                        part = position
                    elif self._failure:
                        raise self._failure
                    else:
                        self._changed.wait(POLL_SECONDS)
                if self._failure:
                    raise self._failure
            while hashed and position < ready:
                block = os.pread(self._fd, min(BLOCK_BYTES, ready - position), position)
                digest.update(block)
                position += len(block)
            position = ready
            if position - flushed >= PART_BYTES:
                _start_writeback(self._fd, flushed, position - flushed)
                flushed = position
        return digest.hexdigest() if hashed else ""


def _start_writeback(fd: int, start: int, length: int) -> None:
    """Keep the disk busy while the network is, so that the final sync has little left to do."""
    with contextlib.suppress(OSError, AttributeError):
        # On pages that are still dirty, this advice only starts their writing; they stay in the cache.
        os.posix_fadvise(fd, start, length, os.POSIX_FADV_DONTNEED)


def _write_at(fd: int, data: bytes, position: int) -> int:
    view = memoryview(data)
    while view:
        written = os.pwrite(fd, view, position)
        view, position = view[written:], position + written
    return position
