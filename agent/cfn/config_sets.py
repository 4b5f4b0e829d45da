"""Which configs run, and in which order."""

from __future__ import annotations

import graphlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from agent.cfn.checks import TRANSFORM, names_in
from agent.cfn.values import Unknown
from agent.config.loader import MOST_STEPS
from agent.config.problems import Position, Problem
from agent.config.reader import Map
from agent.errors import AgentError, suggestion

KEY = "configSets"


class Member(NamedTuple):
    name: str
    is_set: bool
    position: Position


class ConfigSets:
    """A fault in any set is in `problems`, whether or not that set will run."""

    def __init__(self, init: Map, complete: bool) -> None:
        """Unless `complete`, a transform may add configs."""
        self.problems: list[Problem] = []
        self.configs = [name for name in init if name != KEY]
        self._sets = {"default": [Member("config", False, init.position)] if "config" in init else []}
        declared = init.get(KEY)
        if isinstance(declared, Map):
            self._sets = {
                name: list(self._members(declared[name], declared.positions[name])) for name in names_in(declared)
            }
            self._check(complete and TRANSFORM not in declared)
        elif declared is None and init and "config" not in init and complete:
            message = f'with no "{KEY}", only the config named "config" runs, and there is none'
            self.problems.append(Problem(init.position, message, warning=True))
        elif declared is not None and not isinstance(declared, Unknown):
            self.problems.append(Problem(init.positions[KEY], f"{KEY} must map each set's name to a list of configs"))

    def expand(self, chosen: Sequence[str]) -> list[str]:
        """A config that is reached twice is listed twice."""
        for name in chosen:
            if name not in self._sets:
                hint = suggestion(name, list(self._sets)) or f"pass --configsets with: {', '.join(self._sets)}"
                raise AgentError("config_invalid", f'the metadata has no config set "{name}"', hint)
        configs: list[str] = []
        left = [member for name in chosen for member in self._sets[name]][::-1]
        for _ in range(MOST_STEPS):
            if not left:
                return configs
            if (member := left.pop()).is_set:
                left += reversed(self._sets[member.name])
            else:
                configs.append(member.name)
        raise AgentError("config_invalid", f"the config sets expand to more than {MOST_STEPS:,} entries")

    def _members(self, value: Any, position: Position) -> Iterator[Member]:
        is_set = isinstance(value, dict) and "ConfigSet" in value
        name = value["ConfigSet"] if is_set else value
        if isinstance(value, list):
            for index, item in enumerate(value):
                yield from self._members(item, value.positions[index])  # type: ignore[attr-defined]
        elif not isinstance(name, str):
            self.problems.append(Problem(position, "a config set holds names of configs, and {ConfigSet: NAME}"))
        elif not isinstance(name, Unknown):
            yield Member(str(name), is_set, position)

    def _check(self, complete: bool) -> None:
        for member in (member for members in self._sets.values() for member in members if complete):
            what, known = ("config set", list(self._sets)) if member.is_set else ("config", self.configs)
            if member.name not in known:
                advice = (len(self.problems) < 20 and suggestion(member.name, known)) or "add it, or remove this"
                self.problems.append(Problem(member.position, f'there is no {what} "{member.name}"; {advice}'))
        references = {name: [m.name for m in members if m.is_set] for name, members in self._sets.items()}
        try:
            graphlib.TopologicalSorter(references).prepare()
        except graphlib.CycleError as error:
            cycle = error.args[1][::-1]
            position = next(member.position for member in self._sets[cycle[0]] if member[:2] == (cycle[1], True))
            self.problems.append(Problem(position, f"the config sets form a cycle: {' -> '.join(cycle)}"))
