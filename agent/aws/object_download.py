"""Downloads an S3 object, in parts."""

from __future__ import annotations

import contextlib
import hashlib
import math
import os
import threading
from collections.abc import Iterator
from typing import Any

from agent.aws import s3, traffic
from agent.aws.arrival import Arrival
from agent.aws.connection import OUTAGE_SECONDS, Aws
from agent.aws.s3_names import Object
from agent.aws.slot_limit import MOST_SLOTS
from agent.aws.traffic import Priority
from agent.aws.transfer import Downloaded, Follow, OutageTimer, Progress, write_at
from agent.aws.workers import Workers
from agent.deadline import Deadline
from agent.errors import AgentError, Throttled, Transient
from agent.host.durable import start_writeback
from agent.retry import retry

PART_BYTES = 8 << 20
LONG_PART_BYTES = 16 << 20
BLOCK_BYTES = 1 << 20  # Larger blocks cost less CPU, but each connection holds one in memory.
SHORT_BLOCK_BYTES = 1 << 16  # A break loses the block that was being read, so a part that has broken reads these.


class ObjectDownload:
    """Ranged GETs side by side, all pinned to the ETag of the first. Memory does not grow with the object.

    Worker threads write the parts into the file. The calling thread waits for each part in order, and hashes it.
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
        self._first_part_bytes = 0
        self._part_bytes = 0

        # The threads share these.
        self._unread_replies: dict[int, Any] = {}  # By the number of the part.
        self._reached: dict[int, int] = {}  # For each part's number, the position that the part has reached.
        self._awaited_part = 0
        self._done_bytes = 0
        self._progress_lock = threading.Lock()
        self._write_lock = threading.Lock()
        self._workers: Workers | None = None

    def run(self, follow: Follow, *, hashed: bool, is_early: bool) -> Downloaded:
        os.ftruncate(self._fd, 0)
        if is_early:
            first_reply = self._open_first_part()
        else:
            first_reply = retry(self._open_first_part, self._deadline.at_most(OUTAGE_SECONDS))
        self._unread_replies[0] = first_reply

        digest = hashlib.sha256() if hashed else None
        with Arrival(self._fd) as arrival:
            if self._size <= self._first_part_bytes:
                self._fetch_part(0)
                self._hash(digest, 0, self._size)
            else:
                follow(arrival)
                self._fetch_side_by_side(arrival, digest)

        return Downloaded(
            size=self._size,
            version=self._etag.strip('"'),
            sha256=digest.hexdigest() if digest else "",
            encryption=first_reply.get("ServerSideEncryption", ""),
            arrival=arrival,
        )

    def _open_first_part(self) -> Any:
        try:
            reply = self._get(Range=f"bytes=0-{PART_BYTES - 1}")
        except AgentError as error:
            if error.answer != "InvalidRange":
                raise
            reply = self._get()  # An empty object has no first byte.

        self._etag = reply.get("ETag", "")
        self._first_part_bytes = int(reply.get("ContentLength", 0))
        content_range = reply.get("ContentRange", "")  # Such as "bytes 0-8388607/52428800".
        _, _, total = content_range.rpartition("/")
        self._size = int(total) if total else self._first_part_bytes
        self._part_bytes = part_bytes_for(self._size)
        return reply

    def _fetch_side_by_side(self, arrival: Arrival, digest: Any) -> None:
        """Once this returns, no part writes again: the caller may reuse or close the file."""
        part_count = 1 + math.ceil((self._size - self._first_part_bytes) / self._part_bytes)
        self._workers = Workers(self._fetch_part, part_count, self._priority, self._deadline, without_slot=1)
        with self._workers as workers:
            for number in range(part_count):
                self._await_part(number, workers, arrival, digest)

    def _await_part(self, number: int, workers: Workers, arrival: Arrival, digest: Any) -> None:
        """Wait for a part, hashing it from the page cache as it arrives."""
        self._awaited_part = number
        start, end = self._bounds_of(number)
        position = start
        while position < end:
            workers.supervise()
            reached = self._reached.get(number, start)
            if reached == position:
                workers.wait()
                continue
            arrival.extend_to(reached)
            self._hash(digest, position, reached)
            position = reached

        # An archive that is being unpacked will be deleted, so it need never reach the disk.
        if not arrival.has_reader:
            start_writeback(self._fd, start, end - start)

    def _hash(self, digest: Any, start: int, end: int) -> None:
        if digest:
            for block in _read_blocks(self._fd, start, end):
                self._deadline.check()  # On a fast link, the hash goes on long after the last part has come.
                digest.update(block)

    def _bounds_of(self, number: int) -> tuple[int, int]:
        """Return the start and the end of a part."""
        if number == 0:
            return 0, self._first_part_bytes
        start = self._first_part_bytes + (number - 1) * self._part_bytes
        return start, min(start + self._part_bytes, self._size)

    def _fetch_part(self, number: int) -> None:
        """Fetch one part. If it breaks, it goes on from its last whole block."""
        outage = OutageTimer(self._deadline, OUTAGE_SECONDS)
        start, end = self._bounds_of(number)
        self._reached[number] = start
        block_bytes = BLOCK_BYTES

        def attempt() -> None:
            nonlocal block_bytes
            try:
                reply = self._unread_replies.pop(number, None) or self._get_range(self._reached[number], end)
                self._read_part(reply, number, end, outage, block_bytes)
            except Transient:
                self._deadline.check()  # A part that was called off has not failed.
                block_bytes = SHORT_BLOCK_BYTES
                raise

        with traffic.SLOTS.connection():
            retry(attempt, outage.deadline)

    def _read_part(self, reply: Any, number: int, end: int, outage: OutageTimer, block_bytes: int) -> None:
        # This needs botocore, which a download from the web must not have to load.
        from agent.aws.refusals import translated

        position = self._reached[number]
        with contextlib.closing(reply["Body"]) as body, translated(f"cannot read {self._source}"):
            while byte_count := self._copy_block(body, position, block_bytes):
                position += byte_count
                outage.note_progress(position)
                self._note_progress(number, byte_count)
                self._priority.give_way(self._deadline)
                self._deadline.check()
        if position != end:
            raise Transient("download_failed", f"cannot read {self._source}: the body was cut short")

    def _copy_block(self, body: Any, position: int, block_bytes: int) -> int:
        """Return the block's size. The block itself is freed here, so that a connection never holds two."""
        block = body.read(block_bytes)
        # The kernel lets one thread at a time write to a file. Waiting there burns CPU, and waiting here does not.
        with self._write_lock:
            write_at(self._fd, block, position)
        return len(block)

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
        try:
            return self._aws.call("s3", "get_object", self._deadline, **self._request, **request)
        except Throttled:
            traffic.SLOTS.note_slow_down()
            raise

    def _note_progress(self, number: int, byte_count: int) -> None:
        traffic.SLOTS.note_bytes(byte_count)
        with self._progress_lock:
            self._done_bytes += byte_count
            self._progress(self._done_bytes, self._size)

        self._reached[number] += byte_count
        if self._workers and number == self._awaited_part:
            self._workers.wake()


def part_bytes_for(size: int) -> int:
    """Each request costs CPU, so the parts are long if that still leaves one for every slot."""
    if size >= MOST_SLOTS * LONG_PART_BYTES:
        return LONG_PART_BYTES
    return PART_BYTES


def _read_blocks(fd: int, start: int, end: int) -> Iterator[bytes]:
    position = start
    while position < end:
        block = os.pread(fd, min(BLOCK_BYTES, end - position), position)
        yield block
        position += len(block)
