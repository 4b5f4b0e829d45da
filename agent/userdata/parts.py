"""Splits userdata into its parts, by the rules that cloud-init follows."""

from __future__ import annotations

import email
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from email.message import Message
from typing import NamedTuple

import yaml

SCRIPT = "text/x-shellscript"
PER_BOOT_SCRIPT = "text/x-shellscript-per-boot"
PER_INSTANCE_SCRIPT = "text/x-shellscript-per-instance"
PER_ONCE_SCRIPT = "text/x-shellscript-per-once"
BOOTHOOK = "text/cloud-boothook"
CLOUD_CONFIG = "text/cloud-config"
ARCHIVE = "text/cloud-config-archive"
JSON_PATCH = "text/cloud-config-jsonp"
TEMPLATE = "text/jinja2"
INCLUDE = "text/x-include-url"
INCLUDE_ONCE = "text/x-include-once-url"
PART_HANDLER = "text/part-handler"
PLAIN = "text/plain"

# The module of cloud-init that runs each type of script.
SCRIPT_MODULES = {
    SCRIPT: "scripts_user",
    PER_BOOT_SCRIPT: "scripts_per_boot",
    PER_INSTANCE_SCRIPT: "scripts_per_instance",
    PER_ONCE_SCRIPT: "scripts_per_once",
}
HANDLED_TYPES = (*SCRIPT_MODULES, BOOTHOOK, CLOUD_CONFIG, JSON_PATCH, TEMPLATE, INCLUDE, INCLUDE_ONCE, PART_HANDLER)

LARGEST_USERDATA = 16 << 20
_MIME_HEADER_BYTES = 4096
# Where one start is the beginning of another, the longer comes first.
_TYPES_BY_START = {
    "#cloud-config-archive": ARCHIVE,
    "#cloud-config-jsonp": JSON_PATCH,
    "#cloud-config": CLOUD_CONFIG,
    "#cloud-boothook": BOOTHOOK,
    "#include-once": INCLUDE_ONCE,
    "#include": INCLUDE,
    "#part-handler": PART_HANDLER,
    "## template: jinja": TEMPLATE,
    "#!": SCRIPT,
}
_TYPES_TOLD_BY_START = (PLAIN, "text/x-not-multipart", SCRIPT)
_GZIP_TYPE = re.compile(r"application/(x-)?(gzip|gunzip|compress).*")


class UserdataPart(NamedTuple):
    name: str  # As cloud-init names the part's file.
    type: str  # A MIME type.
    data: bytes
    line: int = 0  # Where its text begins in the decoded userdata, or 0 if the part is encoded there.
    merge_type: str = ""  # From its Merge-Type header.
    is_mime_text: bool = False  # Whether it stands in a MIME message as it is, with no transfer encoding.

    @property
    def text(self) -> str:
        return self.data.decode("utf-8", "replace")

    @property
    def is_node_config(self) -> bool:
        """Whether it is for nodeadm, which joins a host to an EKS cluster and reads the userdata for itself."""
        if self.type == "application/node.eks.aws":
            return True
        return self.type == PLAIN and b"node.eks.aws/" in self.data and b"NodeConfig" in self.data

    @property
    def unreadable_character(self) -> re.Match[str] | None:
        """The first that makes cloud-init drop the part. It turns each into one byte, and that is not UTF-8."""
        if not self.is_mime_text or self.type not in (*SCRIPT_MODULES, BOOTHOOK, CLOUD_CONFIG):
            return None
        return re.search("[\u0080-\u00ff]", self.text)

    def line_of(self, own_line: int) -> int:
        """The line of the whole userdata that holds this line of the part."""
        return self.line + own_line - 1 if self.line else 0


def split_userdata(userdata: bytes) -> list[UserdataPart]:
    parts: list[UserdataPart] = []
    for part in _unnamed_parts(gunzip(userdata)):
        default_name = f"part-{len(parts) + 1:03}"
        parts.append(part._replace(name=_file_name(part.name) or default_name))
    return parts


def type_by_start(data: bytes) -> str:
    """The type that the first line declares, or nothing."""
    try:
        start = data.decode().lstrip().lower()
    except UnicodeDecodeError:
        return ""
    for prefix, content_type in _TYPES_BY_START.items():
        if start.startswith(prefix):
            return content_type
    return ""


def gunzip(data: bytes) -> bytes:
    """Anything that is not whole gzip is returned as it is."""
    try:
        return gzip.GzipFile(fileobj=io.BytesIO(data)).read(LARGEST_USERDATA)
    except (OSError, EOFError, zlib.error):
        return data


def _unnamed_parts(userdata: bytes) -> Iterator[UserdataPart]:
    if b"mime-version:" in userdata[:_MIME_HEADER_BYTES].lower():
        parts = list(_mime_parts(userdata))
    else:
        parts = [UserdataPart("", type_by_start(userdata) or PLAIN, userdata, line=1)]
    for part in parts:
        if part.type == ARCHIVE:
            yield from _archived_parts(part)
        else:
            yield part


def _mime_parts(userdata: bytes) -> Iterator[UserdataPart]:
    searched = 0
    for message in email.message_from_bytes(userdata).walk():
        if message.is_multipart():
            continue
        part = _mime_part(message)
        offset = userdata.find(part.data, searched)
        if offset >= 0:
            searched = offset + len(part.data)
            part = part._replace(line=userdata.count(b"\n", 0, offset) + 1)
        yield part


def _mime_part(message: Message) -> UserdataPart:
    """A multipart whose boundary never comes is returned as one part, of its own type."""
    payload = message.get_payload(decode=True)
    data = payload if isinstance(payload, bytes) else b""
    content_type = message.get_content_type()
    if _GZIP_TYPE.fullmatch(content_type):
        data = gunzip(data)
        content_type = PLAIN
    if content_type in _TYPES_TOLD_BY_START:
        fallback = SCRIPT if content_type == SCRIPT else PLAIN
        content_type = type_by_start(data) or fallback
    merge_type = message.get("Merge-Type") or message.get("X-Merge-Type") or ""
    encoding = str(message.get("Content-Transfer-Encoding", "")).strip().lower()
    is_mime_text = encoding not in ("base64", "quoted-printable")
    name = message.get_filename() or ""
    return UserdataPart(name, content_type, data, merge_type=str(merge_type), is_mime_text=is_mime_text)


def _archived_parts(archive: UserdataPart) -> Iterator[UserdataPart]:
    """An archive that is not a YAML list stays one part, which nothing runs."""
    try:
        entries = yaml.safe_load(archive.data)
    except (yaml.YAMLError, ValueError, RecursionError):
        entries = None
    if not isinstance(entries, list):
        yield archive
        return
    for entry in entries:
        fields = entry if isinstance(entry, dict) else {"content": entry}
        content = fields.get("content") or ""
        data = content if isinstance(content, bytes) else str(content).encode("utf-8", "replace")
        content_type = fields.get("type") or type_by_start(data) or CLOUD_CONFIG
        merge_type = fields.get("Merge-Type", "")
        yield UserdataPart(str(fields.get("filename", "")), str(content_type), data, merge_type=str(merge_type))


def _file_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.()-]", "", name.replace("/", "_"))
