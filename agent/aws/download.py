"""Downloads from S3 or the web, whole or not at all."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Mapping

from agent.aws import s3
from agent.aws.connection import Aws
from agent.aws.object_download import ObjectDownload
from agent.aws.s3_names import Object
from agent.aws.traffic import Priority
from agent.aws.transfer import Downloaded, Follow, Progress
from agent.aws.web_download import WebDownload
from agent.deadline import Deadline
from agent.errors import AgentError
from agent.redaction import public_url

MOST_RESTARTS = 3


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
    follow: Follow = lambda arrival: None,
    headers: Mapping[str, str] | None = None,
    early: Priority | None = None,
) -> Downloaded:
    """Download `source` into the open file `fd`. To cancel the download, raise from `progress`.

    Pass `early` for a download that starts before its step does. It pauses for downloads that a step is waiting for,
    and its first request is not retried.
    """
    if isinstance(source, str):
        source = source_of(source)
    is_early = early is not None
    priority = early or Priority()

    with contextlib.ExitStack() as stack:
        if not is_early:
            stack.enter_context(priority.due())
        if isinstance(source, str):
            return WebDownload(source, fd, deadline, progress, priority, headers).run(follow, is_early=is_early)

        aws.await_role(deadline)
        for _ in range(MOST_RESTARTS):
            attempt = ObjectDownload(aws, source, fd, deadline, progress, priority)
            try:
                with s3.with_hints(source):
                    return attempt.run(follow, hashed=hashed, is_early=is_early)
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
