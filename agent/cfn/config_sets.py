"""Works out from `configSets` which configs run, and in which order."""

from __future__ import annotations

import graphlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from agent.cfn.checks import TRANSFORM, names_in
from agent.cfn.values import Unknown
from agent.config.loader import MOST_STEPS
from agent.config.problems import MOST_SUGGESTIONS, Position, Problem
from agent.config.reader import Map, Seq
from agent.errors import AgentError, suggestion

KEY = "configSets"


class Member(NamedTuple):
    """An entry of a set. It names a config or another set."""

    name: str
    is_set: bool
    position: Position


class ConfigSets:
    """A fault in any set is in `problems`, whether or not that set will run."""

    def __init__(self, init: Map, *, is_complete: bool) -> None:
        """Unless `is_complete`, a transform may add configs."""
        self.problems: list[Problem] = []
        self.configs = [name for name in init if name != KEY]
        self._sets: dict[str, list[Member]] = {}

        declared = init.get(KEY)
        if isinstance(declared, Map):
            self._read_sets(declared, is_complete)
        else:
            self._use_default_set(init, is_complete)

    def expand(self, chosen: Sequence[str]) -> list[str]:
        """Return the configs of the chosen sets. A config that is reached twice is listed twice."""
        stack: list[Member] = []
        for name in chosen:
            if name not in self._sets:
                hint = suggestion(name, list(self._sets)) or f"pass --configsets with: {', '.join(self._sets)}"
                raise AgentError("config_invalid", f'the metadata has no config set "{name}"', hint)
            stack += self._sets[name]
        stack.reverse()

        configs: list[str] = []
        for _ in range(MOST_STEPS):
            if not stack:
                return configs
            member = stack.pop()
            if member.is_set:
                stack += reversed(self._sets[member.name])
            else:
                configs.append(member.name)
        raise AgentError("config_invalid", f"the config sets expand to more than {MOST_STEPS:,} entries")

    def _use_default_set(self, init: Map, is_complete: bool) -> None:
        self._sets["default"] = []
        if "config" in init:
            self._sets["default"].append(Member("config", is_set=False, position=init.position))

        if KEY in init:
            if not isinstance(init[KEY], Unknown):
                message = f"{KEY} must map each set's name to a list of configs"
                self.problems.append(Problem(init.positions[KEY], message))
        elif init and is_complete and "config" not in init:
            message = f'with no "{KEY}", only the config named "config" runs, and there is none'
            self.problems.append(Problem(init.position, message, warning=True))

    def _read_sets(self, declared: Map, is_complete: bool) -> None:
        for name in names_in(declared):
            self._sets[name] = self._read_members(declared[name], declared.positions[name])

        if is_complete and TRANSFORM not in declared:
            for members in self._sets.values():
                for member in members:
                    self._check_exists(member)
        self._check_for_cycle()

    def _read_members(self, value: Any, position: Position) -> list[Member]:
        if isinstance(value, Seq):
            members = []
            for index, item in enumerate(value):
                members += self._read_members(item, value.positions[index])
            return members

        is_set = isinstance(value, dict) and "ConfigSet" in value
        name = value["ConfigSet"] if is_set else value
        if isinstance(name, Unknown):
            return []
        if not isinstance(name, str):
            self.problems.append(Problem(position, "a config set holds names of configs, and {ConfigSet: NAME}"))
            return []
        return [Member(str(name), is_set, position)]

    def _check_exists(self, member: Member) -> None:
        known = list(self._sets) if member.is_set else self.configs
        if member.name in known:
            return

        advice = ""
        if len(self.problems) < MOST_SUGGESTIONS:
            advice = suggestion(member.name, known)
        advice = advice or "add it, or remove this"
        what = "config set" if member.is_set else "config"
        self.problems.append(Problem(member.position, f'there is no {what} "{member.name}"; {advice}'))

    def _check_for_cycle(self) -> None:
        graph = {}
        for name, members in self._sets.items():
            graph[name] = [member.name for member in members if member.is_set]

        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            cycle = list(reversed(error.args[1]))
            links = [member for member in self._sets[cycle[0]] if member.is_set and member.name == cycle[1]]
            self.problems.append(Problem(links[0].position, f"the config sets form a cycle: {' -> '.join(cycle)}"))
