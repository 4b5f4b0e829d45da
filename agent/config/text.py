"""A config's bytes as text, however an editor or a tool saved them."""

from __future__ import annotations

import codecs
import gzip
import io
import re
import zlib

from agent.config.problems import Position, config_error

LARGEST_CONFIG = 4 << 20
STARTER = "steps:\n  - name: hello\n    run: echo hello"
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode(data: bytes, name: str) -> str:
    top = Position(name)
    if data.startswith(b"\x1f\x8b") and len(data) <= LARGEST_CONFIG:
        try:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(LARGEST_CONFIG + 1)
        except (OSError, EOFError, zlib.error):
            raise config_error(top, "this is gzip, but damaged or cut short: upload it again") from None
    if len(data) > LARGEST_CONFIG:
        raise config_error(top, "a config may be 4 MiB at most: move large content to S3 and fetch it")
    if is_script(script := data.decode("utf-8-sig", "surrogateescape").lstrip()):
        # Its bytes stay as they are, unless the #! line shows that it was saved on Windows.
        return script.replace("\r\n", "\n") if script.partition("\n")[0].endswith("\r") else script
    encoding = next((encoding for mark, encoding in _MARKS if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and b"\0" in data:
        raise config_error(
            top,
            "this is binary, or UTF-16 with no byte-order mark: a config is YAML text, best saved as UTF-8",
        )
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        before = data[: error.start]
        position = Position(name, before.count(b"\n") + 1, len(before.rpartition(b"\n")[2]) + 1)
        raise config_error(
            position, f"byte 0x{data[error.start]:02X} is not {encoding.upper()} text: save the file as UTF-8"
        ) from None
    return re.sub(r"\r+\n|\r", "\n", text.lstrip("\ufeff")) if "\r" in text else text.lstrip("\ufeff")


def is_script(text: str) -> bool:
    """A config may have a #! line too: one that names the agent."""
    first_line = text.lstrip().partition("\n")[0]
    return first_line.startswith("#!") and not re.search(r"bootstrap-agent(?!/bin/python(?!.*\bagent\b))", first_line)


def refuse_other_formats(text: str, name: str) -> None:
    first_line = text.lstrip().partition("\n")[0].strip()
    instead = "keep it as the userdata, and have it call `bootstrap-agent run --after-cloud-init`"
    if first_line.startswith(("#cloud-config", "## template: jinja")):
        raise config_error(Position(name), f"this is a #cloud-config file, which is for cloud-init: {instead}")
    if first_line.lower().startswith(("content-type: multipart", "mime-version:")):
        raise config_error(Position(name), f"this is multipart userdata, which is for cloud-init: {instead}")
    if is_script(text):
        raise config_error(Position(name), "a script cannot be included: put its text in a step, under `- run: |`")
