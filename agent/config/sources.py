"""Where a config comes from: a path, stdin, S3 or the web."""

from __future__ import annotations

import hashlib
import os
import posixpath
import re
import select
from typing import TYPE_CHECKING
from urllib.parse import urljoin

from agent.aws.s3_names import VERSION_MARK
from agent.config.loader import Document
from agent.config.text import LARGEST_CONFIG, STARTER, decode
from agent.deadline import POLL_SECONDS, Deadline
from agent.errors import AgentError, Missing
from agent.redaction import SECRETS, public_url

if TYPE_CHECKING:
    from agent.aws.connection import Aws


def is_remote(source: str) -> bool:
    return bool(re.match(r"[A-Za-z][A-Za-z0-9+]*://", source))


def is_stream(source: str) -> bool:
    """Whether it can be read only once, by the process that was given it."""
    return source == "-" or source.startswith(("/dev/stdin", "/dev/fd/", "/proc/"))


def beside(parent: str, source: str) -> str:
    """An include's whole name. A relative one is beside the file that includes it."""
    if is_remote(source) or source.startswith("/"):
        return source
    if parent.startswith("s3://"):
        folder = posixpath.dirname(parent.rpartition(VERSION_MARK)[0] or parent).removeprefix("s3://")
        path, mark, version_id = source.partition(VERSION_MARK)
        return f"s3://{posixpath.normpath(posixpath.join(folder, path))}{mark}{version_id}"
    if is_remote(parent):
        return urljoin(parent, source)
    return os.path.normpath(os.path.join(os.path.dirname(parent), "./" + source))


def read_document(source: str, aws: Aws | None, deadline: Deadline) -> Document:
    """`aws` is needed only for a remote source."""
    return document_of(source, read_source(source, aws, deadline))


def document_of(source: str, data: bytes) -> Document:
    return Document(source.partition("#sha256=")[0], decode(data, name_of(source)))


def name_of(source: str) -> str:
    return Document(source.partition("#sha256=")[0], "").name


def read_source(source: str, aws: Aws | None, deadline: Deadline) -> bytes:
    from agent.aws.download import check_digest

    source, pinned, digest = source.partition("#sha256=")
    name = name_of(source)
    if pinned and not re.fullmatch("[0-9a-fA-F]{64}", digest):
        raise AgentError("config_invalid", f"{name}: #sha256= needs 64 hex digits", "use the output of sha256sum")
    if is_remote(source):
        assert aws
        data = _read_remote(source, bool(pinned), aws, deadline)
    else:
        data = _read_local(source, deadline)
    if len(data) <= LARGEST_CONFIG:
        check_digest(name, digest, hashlib.sha256(data).hexdigest())
    return data


def _read_local(path: str, deadline: Deadline) -> bytes:
    data = bytearray()
    try:
        # Never blocking, as a pipe that no one closes must not outlast the deadline.
        with open(os.dup(0) if path == "-" else os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
            while len(data) <= LARGEST_CONFIG:
                deadline.check()
                if select.select([file], [], [], POLL_SECONDS)[0]:
                    block = file.read(1 << 20)
                    if block == b"":
                        break
                    data += block or b""
    except FileNotFoundError:
        hint = f"pass a path, s3:// or https:// source, or write that file. The smallest config is:\n{STARTER}"
        raise Missing("config_missing", f"there is no config at {path}", hint) from None
    except OSError as error:
        raise AgentError("config_missing", f"cannot read {path}: {error.strerror}", "name a readable file") from None
    return bytes(data)


def _read_remote(url: str, pinned: bool, aws: Aws, deadline: Deadline) -> bytes:
    from agent.aws.download import download_small
    from agent.aws.http import is_loopback

    SECRETS.add_url(url)
    if not url.startswith(("s3://", "https://")) and not (url.startswith("http://") and (pinned or is_loopback(url))):
        hint = "use s3:// or https://; plain http:// needs a #sha256= pin, as the config runs as root"
        raise AgentError("config_missing", f"cannot read a config from {public_url(url)}", hint)
    return download_small(aws, url, LARGEST_CONFIG, deadline)[0]
