"""Describes what is wrong with a config, and where."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from agent.errors import AgentError

MOST_IN_A_REASON = 10
# Searching for a likely typo is slow, so it is done only for the first problems.
MOST_SUGGESTIONS = 20
WHOLE_FILE = 0  # As a position's line, this means no line in particular.


class Position(NamedTuple):
    file: str
    line: int = 1
    column: int = 1

    def __str__(self) -> str:
        if self.line == WHOLE_FILE:
            return self.file
        return f"{self.file}:{self.line}:{self.column}"


class Problem(NamedTuple):
    position: Position
    message: str
    warning: bool = False

    def __str__(self) -> str:
        if self.warning:
            return f"{self.position}: warning: {self.message}"
        return f"{self.position}: {self.message}"


class ConfigError(AgentError):
    def __init__(self, problems: Iterable[Problem], *, offline: bool = True) -> None:
        """`offline` says that the problems can be found with no network."""
        self.problems = list(problems)

        lines = [str(problem) for problem in self.problems[:MOST_IN_A_REASON]]
        left_out = len(self.problems) - len(lines)
        if left_out:
            lines.append(f"and {left_out} more")

        hint = "`bootstrap-agent validate FILE` finds these before a launch" if offline else ""
        super().__init__("config_invalid", "\n".join(lines), hint)


def config_error(position: Position, message: str) -> ConfigError:
    return ConfigError([Problem(position, message)])
