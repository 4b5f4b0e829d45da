"""Reads a CloudFormation template, and checks each Init block. There, what a function yields is unknown, and passes."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from agent.cfn.checks import TRANSFORM
from agent.cfn.metadata import INIT
from agent.cfn.translate import Translation
from agent.cfn.values import Unknown
from agent.config.loader import Document
from agent.config.problems import ConfigError, Position, Problem
from agent.config.reader import Map, Reader
from agent.config.text import is_script

_FUNCTIONS = (
    "And",
    "Base64",
    "Cidr",
    "Condition",
    "Contains",
    "EachMemberEquals",
    "EachMemberIn",
    "Equals",
    "FindInMap",
    "GetAZs",
    "GetAtt",
    "If",
    "ImportValue",
    "Join",
    "Length",
    "Not",
    "Or",
    "Ref",
    "RefAll",
    "Select",
    "Split",
    "Sub",
    "ToJsonString",
    "Transform",
    "ValueOf",
    "ValueOfAll",
)
# Any one of these at the top marks a template, or a resource's metadata.
_TOP_KEYS = ("AWSTemplateFormatVersion", "Resources", INIT)
_TOP_KEY_LINE = re.compile(rf"^({'|'.join(_TOP_KEYS)}):", re.MULTILINE)


class Template(NamedTuple):
    top: Map  # Each function is in its long form, such as {Ref: X}.
    problems: list[Problem]  # These were met in reading it.


class _TemplateReader(Reader):
    def apply_tag(self, tag: str, value: Any, position: Position) -> Any:
        if not tag.startswith("!"):
            return value
        name = tag.removeprefix("!")
        if name not in _FUNCTIONS:
            self.problems.append(Problem(position, f"{tag} is not one of CloudFormation's own functions", warning=True))

        call = Map(position)
        call.put(name if name == "Ref" else f"Fn::{name}", value, position, position)
        return call

    def report_repeated_key(self, key: str, position: Position, first: Position) -> None:
        message = f'"{key}" is repeated (first on line {first.line}), and only one of them counts'
        self.problems.append(Problem(position, message, warning=True))


def read_template(document: Document) -> Template | None:
    """Return None if this is neither a template nor a resource's metadata."""
    if is_script(document.text) or not any(key in document.text for key in _TOP_KEYS):
        return None

    reader = _TemplateReader(document.text, document.name)
    try:
        top = reader.read()
    except ConfigError:
        looks_like_template = _TOP_KEY_LINE.search(document.text)
        if looks_like_template:
            raise
        return None
    if isinstance(top, Map) and "TemplateBody" in top:
        message = "this is the whole reply of `aws cloudformation get-template`: save only its TemplateBody"
        raise ConfigError([Problem(top.key_positions["TemplateBody"], message)])
    if not isinstance(top, Map) or not any(key in top for key in _TOP_KEYS):
        return None
    return Template(top, reader.problems)


def init_problems(template: Template) -> list[Problem] | None:
    """Return None if it has no Init block that can be read."""
    problems = []
    has_checked = False
    for written in _metadata_blocks(template.top):
        metadata = _replace_functions(copy.deepcopy(written))
        problems += Translation(metadata).check()
        if not isinstance(metadata[INIT], Unknown):
            has_checked = True
    return problems if has_checked or problems else None


def _metadata_blocks(top: Map) -> Iterator[Map]:
    if INIT in top:
        yield top
    yield from _metadata_of_resources(top.get("Resources"))


def _metadata_of_resources(resources: Any) -> Iterator[Map]:
    if not isinstance(resources, Map):
        return

    for name, resource in resources.items():
        if name.startswith("Fn::ForEach::") and isinstance(resource, list):
            # A loop holds its variable, its values, and then the resources that it makes.
            for looped_resources in resource[2:]:
                yield from _metadata_of_resources(looped_resources)
        elif isinstance(resource, Map):
            metadata = resource.get("Metadata")
            if isinstance(metadata, Map) and INIT in metadata:
                yield metadata


def _replace_functions(value: Any) -> Any:
    """Put Unknown for each function in its long form, such as {Ref: X}. Containers are changed in place."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            value[index] = _replace_functions(item)
        return value
    if not isinstance(value, Map):
        return value

    keys = list(value)
    if len(keys) == 1 and re.fullmatch("Ref|Fn::.+", keys[0]):
        return Unknown(keys[0])

    for key in keys:
        if key.startswith("Fn::"):
            # A function that stands beside other keys may add to them.
            del value[key]
            value.put(TRANSFORM, Unknown(key), value.position, value.position)
        else:
            value[key] = _replace_functions(value[key])
    return value
