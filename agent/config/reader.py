"""Reads YAML as mappings, lists and text that remember where they stood. No scalar is given a type here."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from agent.config.problems import Position, Problem, config_error
from agent.config.yaml_errors import UNQUOTED_EXPRESSION, explain_yaml_error
from agent.steps.options import Plain

DEEPEST_NESTING = 50
# These two limits count with every alias expanded.
MOST_VALUES = 500_000
MOST_CHARACTERS = 32 * 1024 * 1024

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_HARMLESS_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "map", "seq")}
# An escaped backslash is matched too, so that its second half is never taken for the start of a pair.
_SURROGATE_PAIR = re.compile(r"(?i)\\\\|\\ud[89ab]..\\ud[c-f]..")


class Map(dict[str, Any]):
    """A mapping that knows its own position, and that of each key and value."""

    def __init__(self, position: Position) -> None:
        super().__init__()
        self.position = position
        self.key_positions: dict[str, Position] = {}
        self.positions: dict[Any, Position] = {}

    def put(self, key: str, value: Any, key_position: Position, position: Position) -> None:
        self[key] = value
        self.key_positions[key] = key_position
        self.positions[key] = position

    def copy_entry(self, other: Map, key: str) -> None:
        self.put(key, other[key], other.key_positions[key], other.positions[key])


class Seq(list[Any]):
    """A list that knows the position of each item, by its index."""

    def __init__(self) -> None:
        super().__init__()
        self.positions: dict[Any, Position] = {}


def position_in(container: Any, path: tuple[object, ...], position: Position) -> Position:
    """Follow the keys and indexes of `path` as far as they lead. `position` is that of the container."""
    for key in path:
        has_positions = isinstance(container, (Map, Seq))
        if not has_positions or key not in container.positions:
            break
        position = container.positions[key]
        container = container[key]
    return position


class _Anchor(NamedTuple):
    """An anchored value, with what each alias of it adds to the size of the document."""

    value: Any
    values: int
    characters: int
    height: int


class Reader:
    """Builds the document from the parser's events, because PyYAML's composer can be made to overflow the stack."""

    def __init__(self, text: str, name: str) -> None:
        self.problems: list[Problem] = []  # Reading goes on after these. Any other is raised.
        self._text = _json_as_yaml(text)
        self._name = name
        self._anchors: dict[str, _Anchor] = {}
        self._values = 0
        self._characters = 0
        self._deepest = 0

    def read(self) -> Any:
        """Return the document, or None if there is none. Raise ConfigError if it cannot be read."""
        try:
            documents = list(self._read_documents())
        except yaml.YAMLError as error:
            raise explain_yaml_error(error, self._text, self._name) from None

        if not documents:
            return None
        if len(documents) > 1:
            _, position = documents[1]
            raise config_error(position, "a second YAML document starts here: remove the --- above it")
        value, _ = documents[0]
        return value

    def apply_tag(self, tag: str, value: Any, position: Position) -> Any:
        """Return what a tagged value stands for. A reader of CloudFormation templates overrides this."""
        if tag not in _HARMLESS_TAGS:
            short_tag = tag.replace("tag:yaml.org,2002:", "!!")
            message = f"YAML reads {short_tag} as a tag: if it is text, put the value in quotes"
            self.problems.append(Problem(position, message))
        return str(value) if isinstance(value, Plain) else value

    def report_repeated_key(self, key: str, position: Position, first: Position) -> None:
        message = f'"{key}" is repeated (first on line {first.line}): remove one, or put "- " before a new step'
        self.problems.append(Problem(position, message))

    def _read_documents(self) -> Iterator[tuple[Any, Position]]:
        events = yaml.parse(self._text, _LOADER)
        for event in events:
            if not isinstance(event, yaml.NodeEvent):
                continue
            value = self._read_node(event, events, depth=0)
            if value != "":
                yield value, self._position_of(event)

    def _read_node(self, event: Any, events: Iterator[Any], depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            return self._read_alias(event, depth)

        values_before = self._values
        characters_before = self._characters
        deepest_before = self._deepest
        self._deepest = depth

        value = self._read_value(event, events, depth)
        if event.tag:
            value = self.apply_tag(event.tag, value, self._position_of(event))
        if event.anchor:
            self._anchors[event.anchor] = _Anchor(
                value,
                values=self._values - values_before,
                characters=self._characters - characters_before,
                height=self._deepest - depth,
            )

        self._deepest = max(self._deepest, deepest_before)
        return value

    def _read_alias(self, event: Any, depth: int) -> Any:
        position = self._position_of(event)
        if event.anchor not in self._anchors:
            message = f"*{event.anchor} names no anchor that ends above it: if it is text, put it in quotes"
            raise config_error(position, message)

        anchor = self._anchors[event.anchor]
        self._count(anchor.values, anchor.characters, depth + anchor.height, position)
        return anchor.value

    def _read_value(self, event: Any, events: Iterator[Any], depth: int) -> Any:
        position = self._position_of(event)
        if isinstance(event, yaml.ScalarEvent):
            self._count(1, len(event.value), depth, position)
            # A scalar has a style if it is in quotes or is a block.
            return event.value if event.style else Plain(event.value)

        self._count(1, 0, depth, position)
        if isinstance(event, yaml.SequenceStartEvent):
            return self._read_sequence(events, depth)
        return self._read_mapping(events, depth, position)

    def _read_sequence(self, events: Iterator[Any], depth: int) -> Seq:
        items = Seq()
        for event in events:
            if isinstance(event, yaml.SequenceEndEvent):
                break
            items.positions[len(items)] = self._position_of(event)
            items.append(self._read_node(event, events, depth + 1))
        return items

    def _read_mapping(self, events: Iterator[Any], depth: int, position: Position) -> Map:
        mapping = Map(position)
        merges = []
        for key_event in events:
            if isinstance(key_event, yaml.MappingEndEvent):
                break
            key = self._read_node(key_event, events, depth + 1)
            value_event = next(events)
            value = self._read_node(value_event, events, depth + 1)

            # YAML reads {{ x }} without quotes as a mapping whose key is a mapping.
            if not isinstance(key, str):
                raise config_error(position, UNQUOTED_EXPRESSION)
            if isinstance(key, Plain) and key == "<<":
                merges.append((value, self._position_of(value_event)))
            elif key in mapping:
                self.report_repeated_key(key, self._position_of(key_event), mapping.key_positions[key])
            else:
                mapping.put(str(key), value, self._position_of(key_event), self._position_of(value_event))

        # The mapping's own keys win over merged ones, wherever the << stands.
        for value, value_position in merges:
            _merge_into(mapping, value, value_position)
        return mapping

    def _count(self, values: int, characters: int, depth: int, position: Position) -> None:
        self._values += values
        self._characters += characters
        self._deepest = max(self._deepest, depth)

        if depth > DEEPEST_NESTING:
            raise config_error(position, f"nesting may be {DEEPEST_NESTING} levels deep at most")
        if self._values > MOST_VALUES or self._characters > MOST_CHARACTERS:
            message = f"with its aliases expanded, a config may hold {MOST_VALUES:,} values and 32 MiB at most"
            raise config_error(position, message)

    def _position_of(self, event: Any) -> Position:
        return Position(self._name, event.start_mark.line + 1, event.start_mark.column + 1)


def _merge_into(mapping: Map, value: Any, position: Position) -> None:
    """Add the entries that a << key brings, where the mapping lacks them."""
    others = value if isinstance(value, list) else [value]
    for other in others:
        if not isinstance(other, Map):
            raise config_error(position, "<< takes a mapping or a list of them, such as <<: *defaults")
        for key in other:
            if key not in mapping:
                mapping.copy_entry(other, key)


def _json_as_yaml(text: str) -> str:
    """JSON is YAML, but for tabs between values and characters that are escaped as surrogate pairs."""
    if not text.lstrip().startswith("{"):
        return text
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return text
    return _SURROGATE_PAIR.sub(_as_yaml_escape, text.replace("\t", " "))


def _as_yaml_escape(match: re.Match[str]) -> str:
    escape = match[0]
    if escape == "\\\\":
        return escape
    character = json.loads(f'"{escape}"')
    return f"\\U{ord(character):08x}"
