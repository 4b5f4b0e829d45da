"""Where a piece of a part, such as one item of a `runcmd`, stands in the userdata's file."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import yaml

from agent.config.problems import Position
from agent.userdata.parts import UserdataPart


class Place(NamedTuple):
    """Where one line of such a piece begins."""

    position: Position
    is_verbatim: bool = True  # Otherwise YAML has changed the line, and its columns say nothing.


class Excerpt(NamedTuple):
    text: str
    places: Sequence[Place]  # There is one for each line of the text.

    def position(self, line: int = 1, column: int = 1) -> Position:
        nearest_line = max(1, min(line, len(self.places)))
        place = self.places[nearest_line - 1]
        if not place.is_verbatim:
            return place.position
        return place.position._replace(column=place.position.column + column - 1)

    def position_at(self, offset: int) -> Position:
        line = self.text.count("\n", 0, offset) + 1
        line_start = self.text.rfind("\n", 0, offset) + 1
        return self.position(line, column=offset - line_start + 1)


def position_in_part(file: str, part: UserdataPart, line: int = 1, column: int = 1) -> Position:
    """A part that is encoded has no lines in the file, so its own are given."""
    if part.line:
        return Position(file, part.line_of(line), column)
    return Position(f"{file}[{part.name}]", line, column)


def position_of_node(file: str, part: UserdataPart, node: yaml.Node) -> Position:
    return position_in_part(file, part, node.start_mark.line + 1, node.start_mark.column + 1)


def excerpt_of_node(file: str, part: UserdataPart, node: yaml.Node, text: str) -> Excerpt:
    """`text` is what the node's value comes to."""
    source = part.text.split("\n")[node.start_mark.line : node.end_mark.line + 1]
    # The text of a literal block begins on the line after its |.
    first = 1 if getattr(node, "style", "") == "|" else 0
    places = []
    for number, line in enumerate(text.split("\n"), first):
        column = source[number].rfind(line) if number < len(source) else -1
        if column < 0:
            places.append(Place(position_of_node(file, part, node), is_verbatim=False))
        else:
            places.append(Place(position_in_part(file, part, node.start_mark.line + number + 1, column + 1)))
    return Excerpt(text, places)


def item_nodes(part: UserdataPart, key: str, count: int) -> list[yaml.Node]:
    """Return the node of each item in a valid cloud-config's list. Where a merge key hides them, the top stands in."""
    top = yaml.compose(part.text, yaml.SafeLoader)
    assert top
    node = value_node(top, key)
    if isinstance(node, yaml.SequenceNode) and len(node.value) == count:
        return list(node.value)
    return [node] * count


def value_node(mapping: yaml.Node, key: str) -> yaml.Node:
    """Return the node of the key's value, or the mapping itself if it has no such key. The last repeat counts."""
    pairs = mapping.value if isinstance(mapping, yaml.MappingNode) else []
    values: list[yaml.Node] = [value for name, value in pairs if name.value == key]
    return values[-1] if values else mapping
