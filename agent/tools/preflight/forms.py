"""Tells userdata from a config or a template, in the forms in which people keep it."""

from __future__ import annotations

import re
from typing import NamedTuple

from agent.config.problems import ConfigError
from agent.config.settings import Settings
from agent.config.text import LARGEST_CONFIG, decode, is_script
from agent.steps.options import options_of
from agent.userdata.parts import UserdataPart, gunzip, split_userdata
from agent.userdata.unrun import decode_base64, is_meant_to_run, unrun_parts

_HEADER = re.compile(
    r"\s*(#cloud-config|#cloud-boothook|## *template: *jinja|content-type:|mime-version:|from nobody )", re.IGNORECASE
)
_TEMPLATE_KEYS = ("AWSTemplateFormatVersion", "Resources", "AWS::CloudFormation::Init")


class Userdata(NamedTuple):
    name: str  # This is the name of its file.
    data: bytes  # Any gzip or base64 has been undone.
    parts: list[UserdataPart]
    is_base64: bool = False
    script: str = ""  # This is its text, if `run SCRIPT` would take the same file.


def as_userdata(name: str, saved: bytes) -> Userdata | None:
    """Return None for a config, for a CloudFormation template, and for anything else that is not userdata."""
    data = gunzip(saved)
    if max(len(saved), len(data)) > LARGEST_CONFIG:
        return None
    text = _text_of(saved)
    if is_script(text):
        return Userdata(name, data, split_userdata(data), script=text)
    decoded = gunzip(decode_base64(data))
    if _is_for_cloud_init(decoded):
        return Userdata(name, decoded, split_userdata(decoded), is_base64=True)
    if _HEADER.match(text):
        return Userdata(name, data, split_userdata(data))
    if _is_config_or_template(text) or not _is_for_cloud_init(data):
        return None
    return Userdata(name, data, split_userdata(data))


def _text_of(saved: bytes) -> str:
    try:
        return decode(saved, "")
    except ConfigError:
        # A MIME part may be binary.
        return gunzip(saved).decode("utf-8", "replace")


def _is_config_or_template(text: str) -> bool:
    """Either may hold userdata, or begin with a comment such as `#include the base`."""
    if text.lstrip().startswith(("{", "#!")):
        return True
    keys = "|".join([*options_of(Settings), *_TEMPLATE_KEYS])
    return bool(re.search(rf"""(?m)^["']?({keys})["']? *:""", text))


def _is_for_cloud_init(data: bytes) -> bool:
    parts = split_userdata(data)
    if is_meant_to_run(data) or any(part.is_node_config for part in parts):
        return True
    return any(finding.is_failure for finding in unrun_parts(parts))
