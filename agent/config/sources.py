"""Reads a config from its source: a path, stdin, S3 or the web."""

from __future__ import annotations

import hashlib
import io
import os
import posixpath
import re
import select
from urllib.parse import urljoin

from agent.aws.connection import Aws
from agent.aws.download import check_digest, download_small
from agent.aws.http import is_loopback
from agent.aws.s3_names import VERSION_MARK
from agent.config.loader import Document
from agent.config.text import LARGEST_CONFIG, STARTER, decode
from agent.deadline import POLL_SECONDS, Deadline
from agent.errors import AgentError, Missing
from agent.redaction import SECRETS, public_url

_PIN_MARK = "#sha256="
_BLOCK_BYTES = 1024 * 1024
_STDIN = 0


def is_remote(source: str) -> bool:
    return bool(re.match(r"[A-Za-z][A-Za-z0-9+]*://", source))


def is_stream(source: str) -> bool:
    """Tell whether the source can be read only once, by the process that was given it."""
    return source == "-" or source.startswith(("/dev/stdin", "/dev/fd/", "/proc/"))


def beside(parent: str, source: str) -> str:
    """Return an include's whole name. A relative one is beside the file that includes it."""
    if is_remote(source) or source.startswith("/"):
        return source
    if parent.startswith("s3://"):
        return _beside_in_s3(parent, source)
    if is_remote(parent):
        return urljoin(parent, source)
    return os.path.normpath(os.path.join(os.path.dirname(parent), "./" + source))


def read_document(source: str, aws: Aws | None, deadline: Deadline) -> Document:
    """`aws` is needed only for a remote source."""
    return document_of(source, read_source(source, aws, deadline))


def document_of(source: str, data: bytes) -> Document:
    return Document(_without_pin(source), decode(data, name_of(source)))


def name_of(source: str) -> str:
    """Return the name by which messages show the source."""
    return Document(_without_pin(source), "").name


def read_source(source: str, aws: Aws | None, deadline: Deadline) -> bytes:
    location, pin_mark, digest = source.partition(_PIN_MARK)
    is_pinned = bool(pin_mark)
    name = name_of(location)
    if is_pinned and not re.fullmatch("[0-9a-fA-F]{64}", digest):
        raise AgentError("config_invalid", f"{name}: #sha256= needs 64 hex digits", "use the output of sha256sum")

    if is_remote(location):
        assert aws
        data = _read_remote(location, is_pinned, aws, deadline)
    else:
        data = _read_local(location, deadline)

    # A source that is too large was not read to its end. `decode` reports its size, which is the real fault.
    if len(data) <= LARGEST_CONFIG:
        check_digest(name, digest, hashlib.sha256(data).hexdigest())
    return data


def _without_pin(source: str) -> str:
    return source.partition(_PIN_MARK)[0]


def _beside_in_s3(parent: str, source: str) -> str:
    parent_without_version = parent.rpartition(VERSION_MARK)[0] or parent
    folder = posixpath.dirname(parent_without_version).removeprefix("s3://")
    relative_path, mark, version_id = source.partition(VERSION_MARK)
    path = posixpath.normpath(posixpath.join(folder, relative_path))
    return f"s3://{path}{mark}{version_id}"


def _read_local(path: str, deadline: Deadline) -> bytes:
    try:
        fd = os.dup(_STDIN) if path == "-" else os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        with open(fd, "rb", buffering=0) as file:
            return _read_without_blocking(file, deadline)
    except FileNotFoundError:
        hint = f"pass a path, s3:// or https:// source, or write that file. The smallest config is:\n{STARTER}"
        raise Missing("config_missing", f"there is no config at {path}", hint) from None
    except OSError as error:
        raise AgentError("config_missing", f"cannot read {path}: {error.strerror}", "name a readable file") from None


def _read_without_blocking(file: io.FileIO, deadline: Deadline) -> bytes:
    """A pipe that no one closes must not outlast the deadline."""
    data = bytearray()
    while len(data) <= LARGEST_CONFIG:
        deadline.check()
        readable, _, _ = select.select([file], [], [], POLL_SECONDS)
        if not readable:
            continue

        block = file.read(_BLOCK_BYTES)
        if block is None:  # There was nothing to read after all.
            continue
        if not block:
            break
        data += block
    return bytes(data)


def _read_remote(url: str, is_pinned: bool, aws: Aws, deadline: Deadline) -> bytes:
    SECRETS.add_url(url)
    if not _is_trusted(url, is_pinned):
        hint = "use s3:// or https://; plain http:// needs a #sha256= pin, as the config runs as root"
        raise AgentError("config_missing", f"cannot read a config from {public_url(url)}", hint)

    data, _ = download_small(aws, url, LARGEST_CONFIG, deadline)
    return data


def _is_trusted(url: str, is_pinned: bool) -> bool:
    if url.startswith("http://"):
        return is_pinned or is_loopback(url)
    return url.startswith(("s3://", "https://"))
