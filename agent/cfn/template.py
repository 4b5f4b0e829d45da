"""Checks each Init block of a CloudFormation template. What an intrinsic function yields is unknown, and passes."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from agent.cfn.checks import TRANSFORM
from agent.cfn.metadata import INIT
from agent.cfn.translate import Translation
from agent.cfn.values import Unknown
from agent.config.loader import Document
from agent.config.problems import ConfigError, Position, Problem
from agent.config.reader import Map, Reader
from agent.config.text import is_script

_FUNCTIONS = (
    *("Ref", "Condition", "And", "Base64", "Cidr", "Equals", "FindInMap", "GetAtt", "GetAZs", "If", "ImportValue"),
    *("Join", "Length", "Not", "Or", "Select", "Split", "Sub", "ToJsonString", "Transform"),
    *("Contains", "EachMemberEquals", "EachMemberIn", "RefAll", "ValueOf", "ValueOfAll"),
)
_TOP_KEYS = ("AWSTemplateFormatVersion", "Resources", INIT)


class _TemplateReader(Reader):
    def apply_tag(self, tag: str, value: Any, position: Position) -> Any:
        if not tag.startswith("!"):
            return value
        if tag[1:] not in _FUNCTIONS:
            self.problems.append(Problem(position, f"{tag} is not one of CloudFormation's own functions", warning=True))
        return Unknown(tag)

    def report_repeated_key(self, key: str, position: Position, first: Position) -> None:
        message = f'"{key}" is repeated (first on line {first.line}), and only one of them counts'
        self.problems.append(Problem(position, message, warning=True))


def template_problems(document: Document) -> list[Problem] | None:
    """None if this is neither a template nor a resource's metadata."""
    if is_script(document.text) or not any(key in document.text for key in _TOP_KEYS):
        return None
    reader = _TemplateReader(document.text, document.name)
    try:
        top = reader.read()
    except ConfigError as error:
        return error.problems if re.search(rf"(?m)^({'|'.join(_TOP_KEYS)}):", document.text) else None
    if not isinstance(top, Map) or not any(key in top for key in _TOP_KEYS):
        return None
    blocks = list(_metadata_blocks(top))
    problems = list(reader.problems)
    if not blocks:
        problems.append(Problem(top.position, f"no resource has {INIT}, so nothing was checked", warning=True))
    for metadata in blocks:
        problems += Translation(_with_unknowns(metadata)).check()
    return sorted(set(problems))


def _metadata_blocks(top: Map) -> Iterator[Map]:
    if INIT in top:
        yield top
    left = [top.get("Resources")]
    while left:
        resources = left.pop()
        for name, resource in resources.items() if isinstance(resources, Map) else ():
            if name.startswith("Fn::ForEach::") and isinstance(resource, list):
                left += resource[2:]
            elif isinstance(resource, Map) and isinstance(found := resource.get("Metadata"), Map) and INIT in found:
                yield found


def _with_unknowns(value: Any) -> Any:
    """Replaces the long forms of the functions, in place. A transform beside other keys may add to them."""
    if isinstance(value, Map):
        if len(value) == 1 and re.fullmatch("Ref|Fn::.+", name := next(iter(value))):
            return Unknown(name)
        for name in list(value):
            if name.startswith("Fn::"):
                del value[name]
                value.put(TRANSFORM, Unknown(name), value.position, value.position)
            else:
                value[name] = _with_unknowns(value[name])
    elif isinstance(value, list):
        value[:] = map(_with_unknowns, value)
    return value
