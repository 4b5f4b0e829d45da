"""Turns a config's bytes into text, however an editor or a tool saved them."""

from __future__ import annotations

import codecs
import gzip
import io
import re
import zlib

from agent.config.problems import Position, config_error

LARGEST_CONFIG = 4 * 1024 * 1024
STARTER = "steps:\n  - name: hello\n    run: echo hello"

_GZIP_MAGIC = b"\x1f\x8b"
# UTF-32 comes first, as its little-endian mark starts with that of UTF-16.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# The Python in the agent's own directory is an interpreter like any other, unless it is told to run the agent.
_NAMES_THE_AGENT = re.compile(r"bootstrap-agent(?!/bin/python(?!.*\bagent\b))")


def decode(data: bytes, name: str) -> str:
    if data.startswith(_GZIP_MAGIC) and len(data) <= LARGEST_CONFIG:
        data = _unzip(data, name)
    if len(data) > LARGEST_CONFIG:
        raise config_error(Position(name), "a config may be 4 MiB at most: move large content to S3 and fetch it")

    script = data.decode("utf-8-sig", "surrogateescape").lstrip()
    if not is_script(script):
        return _decode_yaml(data, name)

    # A script's bytes stay as they are, unless its #! line shows that it was saved on Windows.
    if _first_line(script).endswith("\r"):
        return script.replace("\r\n", "\n")
    return script


def is_script(text: str) -> bool:
    """A config may have a #! line too, but that one names the agent."""
    first_line = _first_line(text)
    return first_line.startswith("#!") and not _NAMES_THE_AGENT.search(first_line)


def refuse_other_formats(text: str, name: str) -> None:
    first_line = _first_line(text).strip()
    instead = "keep it as the userdata, and have it call `bootstrap-agent run --after-cloud-init`"
    if first_line.startswith(("#cloud-config", "## template: jinja")):
        raise config_error(Position(name), f"this is a #cloud-config file, which is for cloud-init: {instead}")
    if first_line.lower().startswith(("content-type: multipart", "mime-version:")):
        raise config_error(Position(name), f"this is multipart userdata, which is for cloud-init: {instead}")
    if is_script(text):
        raise config_error(Position(name), "a script cannot be included: put its text in a step, under `- run: |`")


def _first_line(text: str) -> str:
    return text.lstrip().partition("\n")[0]


def _unzip(data: bytes, name: str) -> bytes:
    """Stop just past the largest size, as a small archive can hold a huge file."""
    try:
        return gzip.GzipFile(fileobj=io.BytesIO(data)).read(LARGEST_CONFIG + 1)
    except (OSError, EOFError, zlib.error):
        raise config_error(Position(name), "this is gzip, but damaged or cut short: upload it again") from None


def _decode_yaml(data: bytes, name: str) -> str:
    encoding = _encoding_of(data)
    if encoding == "utf-8" and b"\0" in data:
        message = "this is binary, or UTF-16 with no byte-order mark: a config is YAML text, best saved as UTF-8"
        raise config_error(Position(name), message)

    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        lines_before = data[: error.start].split(b"\n")
        position = Position(name, line=len(lines_before), column=len(lines_before[-1]) + 1)
        message = f"byte 0x{data[error.start]:02X} is not {encoding.upper()} text: save the file as UTF-8"
        raise config_error(position, message) from None

    return re.sub(r"\r+\n|\r", "\n", text.lstrip("\ufeff"))


def _encoding_of(data: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return encoding
    return "utf-8"
