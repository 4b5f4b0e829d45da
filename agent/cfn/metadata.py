"""A resource's Metadata, as JSON text."""

from __future__ import annotations

import json
import re
from typing import Any, cast

from agent.config.loader import Document
from agent.config.problems import ConfigError, Position, config_error
from agent.config.reader import Map, Reader

INIT = "AWS::CloudFormation::Init"
AUTHENTICATION = "AWS::CloudFormation::Authentication"


def parse(document: Document) -> Map:
    """With the position of each value."""
    top = Position(document.name)
    try:
        metadata = json.loads(document.text)
    except json.JSONDecodeError as error:
        position = Position(document.name, error.lineno, error.colno)
        raise config_error(position, f"this is not a resource's Metadata as JSON: {error.msg}") from None
    except (ValueError, RecursionError):
        raise config_error(top, "this JSON is nested too deeply, or has too long a number") from None
    if not isinstance(metadata, dict) or not metadata.get(INIT):
        is_template = isinstance(metadata, dict) and "Resources" in metadata
        advice = "; give one resource's Metadata, not the whole template" if is_template else ""
        raise config_error(top, f"there is no {INIT} here, or it is empty{advice}")
    # YAML would take some of these for line ends.
    reader = Reader(re.sub(r"[^\x00-\x7e]", lambda found: json.dumps(found[0])[1:-1], document.text), document.name)
    try:
        tree: Map = reader.read()
        if not reader.problems:
            return tree
    except ConfigError:
        pass
    # JSON allows a repeated key, and line ends where YAML does not. That costs only the positions.
    return cast(Map, Reader(json.dumps(metadata), document.name).read())


def value_at(metadata: Any, path: str) -> Any:
    """None if it is absent. A dot descends into a mapping, unless a backslash comes before it."""
    for part in re.split(r"(?<!\\)\.", path) if path else ():
        metadata = metadata.get(part.replace("\\.", ".")) if isinstance(metadata, dict) else None
    return metadata
