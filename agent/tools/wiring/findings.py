"""What the checks have to say about one way in which a template may be deployed."""

from __future__ import annotations

import enum
from typing import NamedTuple

from agent.config.problems import Position
from agent.tools.wiring.symbols import shown


class Level(enum.Enum):
    ERROR = enum.auto()
    WARNING = enum.auto()
    NOT_CHECKED = enum.auto()


class Finding(NamedTuple):
    level: Level
    message: str


class Findings:
    """A finding is known by its position and its topic, as its message may quote a value that a parameter changes."""

    def __init__(self) -> None:
        self.by_key: dict[tuple[Position, str], Finding] = {}
        self.has_checked = False
        # While something unseen could put a fault right, an error is only a warning.
        self.is_sure = True

    def error(self, position: Position, topic: str, message: str, *, is_sure: bool = True) -> None:
        level = Level.ERROR if is_sure and self.is_sure else Level.WARNING
        self._add(position, topic, level, message)

    def warn(self, position: Position, topic: str, message: str) -> None:
        self._add(position, topic, Level.WARNING, message)

    def not_checked(self, position: Position, message: str) -> None:
        self._add(position, message, Level.NOT_CHECKED, f"not checked: {message}")

    def _add(self, position: Position, topic: str, level: Level, message: str) -> None:
        self.by_key[position, topic] = Finding(level, shown(message))
