"""What is wrong with a config, and where."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from agent.errors import AgentError

MOST_IN_A_REASON = 10


class Position(NamedTuple):
    file: str
    line: int = 1  # 0 for all of it
    column: int = 1

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}" if self.line else self.file


class Problem(NamedTuple):
    position: Position
    message: str
    warning: bool = False

    def __str__(self) -> str:
        return f"{self.position}: {'warning: ' if self.warning else ''}{self.message}"


class ConfigError(AgentError):
    def __init__(self, problems: Iterable[Problem], *, offline: bool = True) -> None:
        self.problems = list(problems)
        lines = [str(problem) for problem in self.problems[:MOST_IN_A_REASON]]
        if more := len(self.problems) - len(lines):
            lines.append(f"and {more} more")
        super().__init__(
            "config_invalid",
            "\n".join(lines),
            "`bootstrap-agent validate FILE` finds these before a launch" if offline else "",
        )


def config_error(position: Position, message: str) -> ConfigError:
    return ConfigError([Problem(position, message)])
