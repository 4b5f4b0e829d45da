"""Parses a resource's Metadata from JSON text."""

from __future__ import annotations

import contextlib
import json
import re
from typing import Any, cast

from agent.config.loader import Document
from agent.config.problems import ConfigError, Position, config_error
from agent.config.reader import Map, Reader

INIT = "AWS::CloudFormation::Init"
AUTHENTICATION = "AWS::CloudFormation::Authentication"


def parse(document: Document) -> Map:
    """Return the metadata with the position of each value. The YAML reader gives those, as JSON is nearly YAML."""
    metadata = _load_json(document)
    if not isinstance(metadata, dict) or not metadata.get(INIT):
        message = f"there is no {INIT} here, or it is empty"
        if isinstance(metadata, dict) and "Resources" in metadata:
            message += "; give one resource's Metadata, not the whole template"
        raise config_error(Position(document.name), message)

    reader = Reader(_escape_non_ascii(document.text), document.name)
    with contextlib.suppress(ConfigError):
        tree: Map = reader.read()
        if not reader.problems:
            return tree

    # JSON allows a repeated key, and line ends where YAML does not. Writing it out afresh costs only the positions.
    return cast(Map, Reader(json.dumps(metadata), document.name).read())


def value_at(metadata: Any, path: str) -> Any:
    """Return None if it is absent. A dot in the path descends into a mapping, unless a backslash comes before it."""
    if not path:
        return metadata

    value = metadata
    for part in re.split(r"(?<!\\)\.", path):
        if not isinstance(value, dict):
            return None
        value = value.get(part.replace("\\.", "."))
    return value


def _load_json(document: Document) -> Any:
    try:
        return json.loads(document.text)
    except json.JSONDecodeError as error:
        position = Position(document.name, error.lineno, error.colno)
        raise config_error(position, f"this is not a resource's Metadata as JSON: {error.msg}") from None
    except (ValueError, RecursionError):
        message = "this JSON is nested too deeply, or has too long a number"
        raise config_error(Position(document.name), message) from None


def _escape_non_ascii(text: str) -> str:
    """YAML would take some of these characters for line ends."""
    return re.sub(r"[^\x00-\x7e]", lambda match: json.dumps(match[0]).strip('"'), text)
