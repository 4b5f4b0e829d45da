"""YAML as mappings, lists and text that remember where they stood. No scalar is given a type here."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

import yaml

from agent.config.problems import Position, Problem, config_error
from agent.steps.options import Plain

DEEPEST_NESTING = 50
MOST_VALUES = 500_000  # with every alias expanded
MOST_CHARACTERS = 32 << 20
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_HARMLESS_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "map", "seq")}


class Map(dict[str, Any]):
    def __init__(self, position: Position) -> None:
        super().__init__()
        self.position = position
        self.key_positions: dict[str, Position] = {}
        self.positions: dict[Any, Position] = {}

    def put(self, key: str, value: Any, key_position: Position, position: Position) -> None:
        self[key], self.key_positions[key], self.positions[key] = value, key_position, position


class Seq(list[Any]):
    def __init__(self) -> None:
        super().__init__()
        self.positions: dict[Any, Position] = {}


def position_in(container: Any, path: tuple[object, ...], position: Position) -> Position:
    for key in path:
        if key not in getattr(container, "positions", ()):
            break
        position, container = container.positions[key], container[key]
    return position


class Reader:
    """Built from the parser's events, because its own composer can be made to overflow the stack."""

    def __init__(self, text: str, name: str) -> None:
        self.problems: list[Problem] = []  # those after which reading can go on
        self._text, self._name = _json_as_yaml(text), name
        self._anchors: dict[str, tuple[Any, int, int, int]] = {}
        self._values = self._characters = self._deepest = 0

    def read(self) -> Any:
        """The document, or None if there is none. Raises ConfigError."""
        documents = []
        try:
            events = yaml.parse(self._text, _LOADER)
            for event in events:
                if isinstance(event, yaml.NodeEvent):
                    value = self._node(event, events, 0)
                    if value != "":
                        documents.append((value, self._position(event.start_mark)))
        except yaml.YAMLError as error:
            raise config_error(*self._explain(error)) from None
        if len(documents) > 1:
            raise config_error(documents[1][1], "a second YAML document starts here: remove the --- above it")
        return documents[0][0] if documents else None

    def tagged(self, tag: str, value: Any, position: Position) -> Any:
        if tag not in _HARMLESS_TAGS:
            shown = tag.replace("tag:yaml.org,2002:", "!!")
            self.problems.append(
                Problem(position, f"YAML reads {shown} as a tag: if it is text, put the value in quotes")
            )
        return str(value) if isinstance(value, Plain) else value

    def repeated(self, key: str, position: Position, first: Position) -> None:
        self.problems.append(
            Problem(
                position,
                f'"{key}" is repeated (first on line {first.line}): remove one, or put "- " before a new step',
            )
        )

    def _node(self, event: Any, events: Iterator[Any], depth: int) -> Any:
        position = self._position(event.start_mark)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise config_error(
                    position,
                    f"*{event.anchor} names no anchor that ends above it: if it is text, put it in quotes",
                )
            value, values, characters, height = self._anchors[event.anchor]
            self._count(values, characters, depth + height, position)
            return value
        before = self._values, self._characters, self._deepest
        self._deepest = depth
        self._count(1, len(getattr(event, "value", "")), depth, position)
        if isinstance(event, yaml.ScalarEvent):
            value = event.value if event.style else Plain(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = self._sequence(events, depth)
        else:
            value = self._mapping(events, depth, position)
        if event.tag:
            value = self.tagged(event.tag, value, position)
        if event.anchor:
            self._anchors[event.anchor] = (
                value,
                self._values - before[0],
                self._characters - before[1],
                self._deepest - depth,
            )
        self._deepest = max(self._deepest, before[2])
        return value

    def _sequence(self, events: Iterator[Any], depth: int) -> Seq:
        items = Seq()
        while not isinstance(event := next(events), yaml.SequenceEndEvent):
            items.positions[len(items)] = self._position(event.start_mark)
            items.append(self._node(event, events, depth + 1))
        return items

    def _mapping(self, events: Iterator[Any], depth: int, position: Position) -> Map:
        mapping, merges = Map(position), []
        while not isinstance(event := next(events), yaml.MappingEndEvent):
            key_position, key = self._position(event.start_mark), self._node(event, events, depth + 1)
            event = next(events)
            value_position, value = self._position(event.start_mark), self._node(event, events, depth + 1)
            if not isinstance(key, str):
                raise config_error(position, 'a value that starts with {{ needs quotes: "{{ ... }}"')
            if isinstance(key, Plain) and key == "<<":
                merges += [(item, value_position) for item in (value if isinstance(value, list) else [value])]
            elif key in mapping:
                self.repeated(key, key_position, mapping.key_positions[key])
            else:
                mapping.put(str(key), value, key_position, value_position)
        for merged, merge_position in merges:
            if not isinstance(merged, Map):
                raise config_error(merge_position, "<< takes a mapping or a list of them, such as <<: *defaults")
            for key in (key for key in merged if key not in mapping):
                mapping.put(key, merged[key], merged.key_positions[key], merged.positions[key])
        return mapping

    def _count(self, values: int, characters: int, depth: int, position: Position) -> None:
        self._values += values
        self._characters += characters
        self._deepest = max(self._deepest, depth)
        if depth > DEEPEST_NESTING:
            raise config_error(position, f"nesting may be {DEEPEST_NESTING} levels deep at most")
        if self._values > MOST_VALUES or self._characters > MOST_CHARACTERS:
            raise config_error(
                position,
                f"with its aliases expanded, a config may hold {MOST_VALUES:,} values and 32 MiB at most",
            )

    def _position(self, mark: Any) -> Position:
        return Position(self._name, mark.line + 1, mark.column + 1)

    def _explain(self, error: yaml.YAMLError) -> tuple[Position, str]:
        lines = self._text.split("\n")
        if not isinstance(error, yaml.MarkedYAMLError) or not error.problem_mark:
            for number, line in enumerate(lines, 1):
                if bad := yaml.reader.Reader.NON_PRINTABLE.search(line):
                    return Position(
                        self._name, number, bad.start() + 1
                    ), f"control character U+{ord(bad[0]):04X}: remove it"
            return Position(self._name), "this is not YAML text"
        position = self._position(error.problem_mark)
        line = lines[min(position.line, len(lines)) - 1]
        if re.match(r"[ -]*\t", line):
            return position, "this line is indented with a tab: YAML allows only spaces"
        nearby = "\n".join(lines[max(0, position.line - 2) : position.line])
        if re.search("(^|:|-) *\u00a0", nearby, re.M):
            return position, "there is a no-break space on this line or the one above, as from a web page: retype it"
        if line.startswith("```"):
            return position, "this is a Markdown fence, copied with the config: remove it and the closing one"
        if re.search(r"^\s*(//|/\*)", nearby, re.M):
            return position, "there is a // or /* comment on this line or the one above: comments start with #"
        advice = "check the indentation, and put quotes around text that holds : or # or starts with a symbol"
        if re.search(r"[:-] +\{\{", line):
            advice = 'a value that starts with {{ needs quotes: "{{ ... }}"'
        begun = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
        return position, f"not valid YAML: {error.problem}{begun}; {advice}"


def _json_as_yaml(text: str) -> str:
    """JSON is YAML, but for tabs between values and characters that are escaped as surrogate pairs."""
    if not text.lstrip().startswith("{"):
        return text
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return text

    def joined(match: re.Match[str]) -> str:
        return match[0] if match[0] == "\\\\" else "\\U%08x" % ord(json.loads(f'"{match[0]}"'))  # noqa: UP031

    return re.sub(r"(?i)\\\\|\\ud[89ab]..\\ud[c-f]..", joined, text.replace("\t", " "))
