"""Downloads from S3 or the web, whole or not at all."""

from __future__ import annotations

import contextlib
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

Progress = Callable[[int, int], None]  # It is told the bytes so far, and the bytes in all.


class Downloaded(NamedTuple):
    size: int
    version: str
    sha256: str  # It may be empty unless it was asked for.
    encryption: str = ""  # S3's name for it. Under some, the ETag is not the object's MD5.
    encoding: str = ""  # A web server's Content-Encoding, which has not been undone.


def source_of(url: str) -> str | Object:
    if url.startswith("s3://"):
        return Object.parse(url)
    return url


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
    if isinstance(source, str):
        source = source_of(source)
    is_early = early is not None
    priority = early or Priority()

    with contextlib.ExitStack() as stack:
        if not is_early:
            stack.enter_context(priority.due())
        if isinstance(source, str):
            return _WebDownload(source, fd, deadline, progress, priority, headers).run(is_early=is_early)

        aws.await_role(deadline)
        for _ in range(MOST_RESTARTS):
            object_download = _ObjectDownload(aws, source, fd, deadline, progress, priority)
            try:
                with s3.with_hints(source):
                    return object_download.run(hashed=hashed, is_early=is_early)
            except AgentError as error:
                was_replaced_meanwhile = error.answer == "PreconditionFailed"
                if not was_replaced_meanwhile:
                    raise
    raise AgentError("download_failed", f"{source} keeps changing while it is read", "give each build its own key")


class _TooLarge(Exception):
    """Ends a download that has passed its limit."""


def download_small(aws: Aws, source: str | Object, most: int, deadline: Deadline) -> tuple[bytes, str]:
    """Return the content and its version. A source of over `most` bytes gives one byte more, and no version."""

    def check_size(done: int, _total: int) -> None:
        if done > most:
            raise _TooLarge

    with tempfile.TemporaryFile() as file:
        try:
            version = download(aws, source, file.fileno(), deadline, progress=check_size).version
        except _TooLarge:
            version = ""
        return file.read(most + 1), version


def check_digest(url: str, expected: str | None, actual: str) -> None:
    if expected and expected.lower() != actual:
        raise AgentError(
            "checksum_mismatch",
            f"{public_url(url)} has sha256 {actual}, not {expected}",
            "if the file was meant to change, update the digest; otherwise do not trust it",
        )


class _OutageTimer:
    """Bounds an outage, not a download: its deadline starts again whenever the download gets further than before."""

    def __init__(self, outer: Deadline, seconds: float) -> None:
        self.deadline = outer.at_most(seconds)
        self._seconds = seconds
        self._furthest = 0

    def note_progress(self, position: int) -> None:
        if position > self._furthest:
            self._furthest = position
            self.deadline.reset(self._seconds)


class _WebDownload:
    """One GET of a URL, which starts again from the first byte if it breaks."""

    def __init__(
        self,
        url: str,
        fd: int,
        deadline: Deadline,
        progress: Progress,
        priority: Priority,
        headers: Mapping[str, str] | None,
    ) -> None:
        self._url = url
        self._fd = fd
        self._deadline = deadline
        self._progress = progress
        self._priority = priority
        self._headers = headers
        self._outage = _OutageTimer(deadline, WEB_OUTAGE_SECONDS)

    def run(self, *, is_early: bool) -> Downloaded:
        if is_early:
            return self._attempt()
        return retry(self._attempt, self._outage.deadline)

    def _attempt(self) -> Downloaded:
        os.ftruncate(self._fd, 0)
        digest = hashlib.sha256()
        size = 0
        with http.get(self._url, self._deadline, self._headers) as response:
            for chunk in http.chunks(response):
                size = _write_at(self._fd, chunk, size)
                digest.update(chunk)
                self._outage.note_progress(size)
                self._progress(size, http.content_length(response))
                # With no known end, a server that tires of waiting for us would seem to have finished.
                if http.has_known_end(response):
                    self._priority.give_way(self._deadline)

        return Downloaded(
            size=size,
            version=http.version_of(response) or digest.hexdigest(),
            sha256=digest.hexdigest(),
            encryption=response.headers.get("x-amz-server-side-encryption", ""),
            encoding=response.headers.get("Content-Encoding", "").lower(),
        )


class _ObjectDownload:
    """Ranged GETs side by side, all pinned to the ETag of the first. Memory does not grow with the object.

    Worker threads write the parts into the file. The calling thread follows them from the first byte, and hashes.
    """

    def __init__(
        self, aws: Aws, source: Object, fd: int, deadline: Deadline, progress: Progress, priority: Priority
    ) -> None:
        self._aws = aws
        self._source = source
        self._request = s3.request_for(source)
        self._fd = fd
        self._progress = progress
        self._priority = priority
        self._deadline = Deadline(parent=deadline)  # It is our own, so that we can cancel it.

        # The first reply gives these.
        self._etag = ""
        self._size = 0

        # The threads share these.
        self._unclaimed_starts: Iterator[int] = iter(())
        self._reached: dict[int, int] = {}  # For each part's start, the position that the part has reached.
        self._done_bytes = 0
        self._failure: BaseException | None = None
        self._changed = threading.Condition()

    def run(self, *, hashed: bool, is_early: bool) -> Downloaded:
        os.ftruncate(self._fd, 0)
        if is_early:
            first_reply = self._open_first_part()
        else:
            first_reply = retry(self._open_first_part, self._deadline.at_most(OUTAGE_SECONDS))

        if self._size <= _length_of(first_reply):
            self._fetch_part(0, self._size, first_reply)
            digest = self._follow_parts(hashed)
        else:
            digest = self._fetch_side_by_side(first_reply, hashed)
        return Downloaded(self._size, self._etag.strip('"'), digest, first_reply.get("ServerSideEncryption", ""))

    def _open_first_part(self) -> Any:
        try:
            reply = self._get(Range=f"bytes=0-{PART_BYTES - 1}")
        except AgentError as error:
            if error.answer != "InvalidRange":
                raise
            reply = self._get()  # An empty object has no first byte.

        self._etag = reply.get("ETag", "")
        total = reply.get("ContentRange", "").rpartition("/")[2]
        self._size = int(total) if total else _length_of(reply)
        return reply

    def _fetch_side_by_side(self, first_reply: Any, hashed: bool) -> str:
        later_starts = range(_length_of(first_reply), self._size, PART_BYTES)
        self._unclaimed_starts = iter(later_starts)

        workers = [threading.Thread(target=self._work, args=[first_reply], daemon=True)]
        for _ in range(min(PARTS_AT_ONCE - 1, len(later_starts))):
            workers.append(threading.Thread(target=self._work, daemon=True))
        for worker in workers:
            worker.start()

        try:
            return self._follow_parts(hashed)
        finally:
            # Once this returns, no part writes again: the caller may reuse or close the file.
            self._deadline.cancel(Stopped("download_failed", "another part failed"))
            for worker in workers:
                worker.join()

    def _work(self, first_reply: Any = None) -> None:
        """Fetch parts until none is left. A failure is handed to the calling thread."""
        try:
            if first_reply:
                self._fetch_part(0, _length_of(first_reply), first_reply)
                # The first worker needs no slot, so that no other download can bring this one to a stop.
                for start in self._unclaimed_starts:
                    self._fetch_part(start, self._end_of_part(start))
            else:
                self._fetch_parts_in_slots()
        except BaseException as error:
            with self._changed:
                self._failure = self._failure or error
                self._changed.notify()

    def _fetch_parts_in_slots(self) -> None:
        while True:
            with self._priority.part_slot(self._deadline):
                start = next(self._unclaimed_starts, None)
                if start is None:
                    return
                self._fetch_part(start, self._end_of_part(start))

    def _end_of_part(self, start: int) -> int:
        return min(start + PART_BYTES, self._size)

    def _fetch_part(self, start: int, end: int, open_reply: Any = None) -> None:
        """Fetch one part, at first from `open_reply` if there is one. It resumes at the byte where it broke."""
        outage = _OutageTimer(self._deadline, OUTAGE_SECONDS)
        self._reached[start] = start

        def attempt() -> None:
            nonlocal open_reply
            try:
                reply = open_reply or self._get_range(self._reached[start], end)
                open_reply = None
                self._read_part(reply, start, end, outage)
            except Transient:
                self._deadline.check()  # A part that was called off has not failed.
                raise

        retry(attempt, outage.deadline)

    def _read_part(self, reply: Any, start: int, end: int, outage: _OutageTimer) -> None:
        # This needs botocore, which a download from the web must not have to load.
        from agent.aws.refusals import translated

        position = self._reached[start]
        with contextlib.closing(reply["Body"]) as body, translated(f"cannot read {self._source}"):
            while block := body.read(BLOCK_BYTES):
                position = _write_at(self._fd, block, position)
                outage.note_progress(position)
                self._note_progress(start, position)
                self._priority.give_way(self._deadline)
                self._deadline.check()
        if position != end:
            raise Transient("download_failed", f"cannot read {self._source}: the body was cut short")

    def _get_range(self, start: int, end: int) -> Any:
        if start == end:
            # Every byte has come, and only the end of the reply was lost.
            return {"Body": open(os.devnull, "rb")}

        request = {"Range": f"bytes={start}-{end - 1}"}
        # A version cannot change, but for the one called "null", which is put while versioning is off.
        can_change = self._source.version_id in (None, "null")
        if self._etag and can_change:
            request["IfMatch"] = self._etag
        reply = self._get(**request)

        content_range = reply.get("ContentRange", "bytes 0-")
        if not content_range.startswith(f"bytes {start}-"):
            reply["Body"].close()
            raise AgentError("download_failed", f"cannot read {self._source}: the server ignores ranges")
        return reply

    def _get(self, **request: Any) -> Any:
        return self._aws.call("s3", "get_object", self._deadline, **self._request, **request)

    def _note_progress(self, start: int, position: int) -> None:
        with self._changed:
            self._done_bytes += position - self._reached[start]
            self._reached[start] = position
            self._changed.notify()
        self._progress(self._done_bytes, self._size)

    def _follow_parts(self, hashed: bool) -> str:
        """Wait for the parts in order, hashing each from the page cache as it arrives."""
        digest = hashlib.sha256()
        part_start = 0
        position = 0
        flushed = 0
        while position < self._size:
            part_start, reached = self._await_bytes_after(part_start, position)
            if hashed:
                for block in _read_blocks(self._fd, position, reached):
                    digest.update(block)
            position = reached

            if position - flushed >= PART_BYTES:
                _start_writeback(self._fd, flushed, position - flushed)
                flushed = position
        return digest.hexdigest() if hashed else ""

    def _await_bytes_after(self, part_start: int, position: int) -> tuple[int, int]:
        """Wait for the byte at `position`. Return the start of its part, and how far that part has got."""
        with self._changed:
            while True:
                if self._failure:
                    raise self._failure
                reached = self._reached.get(part_start, part_start)
                if reached != position:
                    return part_start, reached

                has_next_part_begun = position > part_start and position in self._reached
                if has_next_part_begun:
                    part_start = position
                else:
                    self._changed.wait(POLL_SECONDS)


def _length_of(reply: Any) -> int:
    return int(reply.get("ContentLength", 0))


def _read_blocks(fd: int, start: int, end: int) -> Iterator[bytes]:
    position = start
    while position < end:
        block = os.pread(fd, min(BLOCK_BYTES, end - position), position)
        yield block
        position += len(block)


def _start_writeback(fd: int, start: int, length: int) -> None:
    """Keep the disk busy while the network is, so that the final sync has little left to do."""
    with contextlib.suppress(OSError, AttributeError):
        # On pages that are still dirty, this advice only starts their writing; they stay in the cache.
        os.posix_fadvise(fd, start, length, os.POSIX_FADV_DONTNEED)


def _write_at(fd: int, data: bytes, position: int) -> int:
    """Write all of the data, and return the position after it. The threads share the file, so none may seek."""
    unwritten = memoryview(data)
    while unwritten:
        count = os.pwrite(fd, unwritten, position)
        unwritten = unwritten[count:]
        position += count
    return position
