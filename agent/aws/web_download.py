"""Downloads a URL, over one connection."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping

from agent.aws import http
from agent.aws.arrival import Arrival
from agent.aws.traffic import Priority
from agent.aws.transfer import Downloaded, Follow, OutageTimer, Progress, write_at
from agent.deadline import Deadline
from agent.retry import retry

WEB_OUTAGE_SECONDS = 120


class WebDownload:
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
        self._outage = OutageTimer(deadline, WEB_OUTAGE_SECONDS)

    def run(self, follow: Follow, *, is_early: bool) -> Downloaded:
        if is_early:
            return self._attempt(follow)
        return retry(lambda: self._attempt(follow), self._outage.deadline)

    def _attempt(self, follow: Follow) -> Downloaded:
        os.ftruncate(self._fd, 0)
        digest = hashlib.sha256()
        size = 0
        with http.get(self._url, self._deadline, self._headers) as response, Arrival(self._fd) as arrival:
            follow(arrival)
            for chunk in http.chunks(response):
                size = write_at(self._fd, chunk, size)
                arrival.extend_to(size)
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
            arrival=arrival,
        )
