"""Finds the parts that cloud-init leaves unrun without reporting an error. The userdata alone shows these."""

from __future__ import annotations

import base64
import codecs
import re
from collections.abc import Iterator, Sequence

from agent.userdata.cloud_config import InvalidCloudConfig, parse_cloud_config
from agent.userdata.findings import Finding
from agent.userdata.parts import (
    ARCHIVE,
    CLOUD_CONFIG,
    HANDLED_TYPES,
    PART_HANDLER,
    PLAIN,
    SCRIPT_MODULES,
    UserdataPart,
    gunzip,
    split_userdata,
    type_by_start,
)

_MOST_BASE64_LAYERS = 3
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# A first line with a slip in it, or a right one that only comments and blank lines come before.
_MISSED_HEADER = re.compile(
    rb"""[ \t]*["']?(\#[ \t]*cloud[-_ ]?(config|boothook|init\s*$)|(\#[ \t]*\\?!|!\#|\#(?=/(usr/)?bin/))[ \t]*/?\w)""",
    re.IGNORECASE,
)
_COMMAND_KEY = re.compile(rb"(?m)^(runcmd|bootcmd|write_files):")
_MIME_HEADER = re.compile(rb"\s*content-type: *multipart/", re.IGNORECASE)


def unrun_parts(parts: Sequence[UserdataPart], *, has_handlers: bool = False) -> Iterator[Finding]:
    """`has_handlers` says that the image has taught cloud-init further types of part."""
    has_handlers = has_handlers or any(part.type == PART_HANDLER for part in parts)
    for part in parts:
        if not part.data.strip() or part.is_node_config:
            continue
        if part.type == CLOUD_CONFIG:
            yield from _invalid_cloud_config(part)
        elif part.type not in HANDLED_TYPES and not has_handlers:
            subject = "the userdata" if len(parts) == 1 else part.name
            yield _unhandled(part, subject)
    yield from _overwritten_scripts(parts)


def is_meant_to_run(userdata: bytes) -> bool:
    """As against plain data, which some program of the image reads for itself."""
    return any(part.type in HANDLED_TYPES for part in split_userdata(userdata))


def decode_base64(data: bytes) -> bytes:
    """Empty if the data is not base64."""
    try:
        return base64.b64decode(b"".join(data.split()), validate=True)
    except ValueError:
        return b""


def _invalid_cloud_config(part: UserdataPart) -> Iterator[Finding]:
    try:
        parse_cloud_config(part.data)
    except InvalidCloudConfig as error:
        message = f"the cloud-config in {part.name} {error}, so cloud-init runs none of it"
        yield Finding(message, "mend it, and check it with `bootstrap-agent validate`", line=part.line_of(error.line))


def _unhandled(part: UserdataPart, subject: str) -> Finding:
    cause, hint = _why_it_is_not_recognised(part)
    if cause:
        return Finding(f"cloud-init does not run {subject}, as {cause}", hint, line=part.line)
    if part.type == PLAIN:
        message = f"cloud-init takes {subject} for plain data, and does not run it"
        hint = "if it is a script, begin it with a line such as #!/bin/bash"
    else:
        message = f"cloud-init has no use for {subject}, whose type is {part.type}"
        hint = "if it is a script, give it the type text/x-shellscript"
    return Finding(message, hint, is_failure=False, line=part.line)


def _why_it_is_not_recognised(part: UserdataPart) -> tuple[str, str]:
    """The cause and its fix, for a part that is plainly meant to run. Both are empty for any other."""
    data = part.data
    if part.type == ARCHIVE:
        return "a #cloud-config-archive must be a YAML list", "mend the YAML"
    if part.type.startswith("multipart/"):
        return "the boundary that its header names never comes", "begin each part with -- and that boundary, unindented"
    if declared := type_by_start(data):
        return f"its type is {part.type}", f"give it the type {declared}"
    if _is_encoded_userdata(data):
        return "it is still in base64", "encode it once only: most tools do that for you"
    if _has_byte_order_mark(data):
        return "it begins with a byte-order mark", "save it as UTF-8 without one"
    if data.startswith(b"\x1f\x8b"):
        return "its gzip is damaged, or was done twice", "compress it once, and pass it as binary or base64"
    if data.lstrip().startswith(b"#!"):
        return "it is not UTF-8", "save it as UTF-8, or make it a MIME part of type text/x-shellscript"
    if _MIME_HEADER.match(data):
        return "its MIME header is not recognised", "begin with Content-Type and MIME-Version: 1.0, unindented"
    if _has_missed_header(data) or _COMMAND_KEY.search(data):
        return "its first line is neither #! nor #cloud-config", "make one of these the very first line"
    return "", ""


def _is_encoded_userdata(data: bytes) -> bool:
    for _ in range(_MOST_BASE64_LAYERS):
        data = gunzip(decode_base64(data))
        if is_meant_to_run(data):
            return True
    return False


def _has_byte_order_mark(data: bytes) -> bool:
    """Only one that hides a header. Plain data may have a mark too."""
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if data.startswith(mark):
            return is_meant_to_run(data.decode(encoding, "replace").encode())
    return False


def _has_missed_header(data: bytes) -> bool:
    for line in data.splitlines():
        if _MISSED_HEADER.match(line):
            return True
        is_preamble = line.strip() in (b"", b"---", b"|") or line.lstrip().startswith(b"#")
        if not is_preamble:
            return False
    return False


def _overwritten_scripts(parts: Sequence[UserdataPart]) -> Iterator[Finding]:
    """cloud-init writes every script to a file of the part's name before it runs any."""
    written: dict[tuple[str, str], UserdataPart] = {}
    for part in parts:
        if part.type not in SCRIPT_MODULES:
            continue
        earlier = written.get((part.type, part.name))
        if earlier and earlier.data != part.data:
            message = f"two scripts are named {part.name}, so cloud-init runs only the later one"
            yield Finding(message, "give each part a filename of its own", line=earlier.line)
        written[part.type, part.name] = part
