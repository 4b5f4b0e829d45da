"""A value of a template, once its functions have been worked out. One of the wrong shape reads as unknown."""

from __future__ import annotations

import re
from typing import Callable, Union

from agent.config.problems import Position
from agent.config.reader import Map
from agent.durations import parse_duration
from agent.tools.wiring.symbols import is_known, symbol
from agent.tools.wiring.text import Piece, Text

# This works out the functions in what a template has at a position.
Resolve = Callable[[object, Position], "Value"]
Content = Union[None, Text, "list[Value]", Map]


class Value:
    """A mapping's entries are worked out only when they are asked for, so that no needless condition is met."""

    def __init__(self, content: Content, position: Position, resolve: Resolve) -> None:
        self.content = content
        self.position = position
        self._resolve = resolve

    def __getitem__(self, key: str) -> Value:
        """An absent entry has the position of the mapping that lacks it."""
        if self.content is None:
            return self
        if not isinstance(self.content, Map):
            return self.unknown()
        if key in self.content:
            return self._resolve(self.content[key], self.content.positions[key])

        may_gain_keys = any(name.startswith("Fn::") for name in self.content)
        if may_gain_keys:
            return self.unknown()
        return Value(None, self.position, self._resolve)

    @property
    def is_absent(self) -> bool:
        return self.content is None

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.content, Map)

    @property
    def is_unknown(self) -> bool:
        return isinstance(self.content, Text) and not is_known(self.content.string)

    @property
    def text(self) -> Text:
        if isinstance(self.content, Text):
            return self.content
        if self.content is None:
            return Text([Piece("", self.position)])
        return self.unknown().text

    @property
    def string(self) -> str:
        """It may hold symbols. It is empty if the value is absent."""
        return self.text.string

    @property
    def is_true(self) -> bool:
        """CloudFormation reads YAML 1.1, which has three words for it."""
        return self.string.lower() in ("true", "yes", "on")

    def names(self) -> list[str]:
        """Return the keys of a mapping."""
        return list(self.content) if isinstance(self.content, Map) else []

    def as_list(self) -> list[Value]:
        """One value stands for a list of one, as it does in a policy."""
        if self.content is None:
            return []
        if isinstance(self.content, list):
            return self.content
        return [self]

    def strings(self) -> list[str]:
        return [item.string for item in self.as_list()]

    def whole_number(self, default: int | None = None) -> int | None:
        if self.is_absent:
            return default
        return int(self.string) if re.fullmatch("[0-9]{1,9}", self.string) else None

    def seconds(self, default: float | None = None) -> float | None:
        if self.is_absent:
            return default
        try:
            return parse_duration(self.string)
        except ValueError:
            return None

    def or_else(self, other: Value) -> Value:
        return other if self.is_absent else self

    def unknown(self) -> Value:
        """Return a value at the same position, of which nothing is known."""
        name = symbol(f"line-{self.position.line}.{self.position.column}")
        return Value(Text([Piece(name, self.position)]), self.position, self._resolve)
