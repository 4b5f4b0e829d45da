"""Reads the mappings of an Init block. What AWS's helper would ignore is a warning here."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from agent.cfn.values import Unknown, is_empty
from agent.config.problems import Position, Problem
from agent.config.reader import Map, position_in
from agent.errors import suggestion
from agent.steps.options import Invalid, is_null, options_of

TRANSFORM = "Fn::Transform"  # as a key, it stands for keys that cannot be known


class Checker:
    def __init__(self) -> None:
        self.problems: list[Problem] = []

    def complain(self, position: Position, message: str, *, warning: bool = False) -> None:
        self.problems.append(Problem(position, message, warning))

    def mapping(self, parent: Map, key: str) -> Map:
        """The mapping under that key. One that is absent, unknown or wrong reads as empty."""
        value = parent.get(key)
        if isinstance(value, Map):
            return value
        if value and not is_null(value) and not isinstance(value, Unknown):
            self.complain(parent.positions[key], f'"{key}" must be a mapping')
        return Map(parent.positions.get(key, parent.position))

    def known_keys(self, given: Map, known: Collection[str], what: str = "key") -> list[str]:
        spellings = {name.lower(): name for name in known}
        for key in given:
            if key not in known and key != TRANSFORM:
                close = suggestion(key, list(spellings)).split('"')[1:2]
                advice = f'did you mean "{spellings[close[0]]}"?' if close else f"known here: {', '.join(known)}"
                self.complain(given.key_positions[key], f'the {what} "{key}" is ignored; {advice}', warning=True)
        return [key for key in given if key in known]

    def options(self, block: type, parent: Map, name: str) -> tuple[dict[str, Any], Mapping[str, Any]]:
        """The valid options of one entry: as they were written, and converted."""
        before, given = len(self.problems), self.mapping(parent, name)
        is_whole = len(self.problems) == before and not isinstance(parent[name], Unknown) and TRANSFORM not in given
        declared = {key: option for key, option in options_of(block).items() if not option.literal}
        converted = {}
        for key in self.known_keys(given, declared):
            try:
                if given[key] == "" or not is_null(given[key]):
                    converted[key] = declared[key].type.convert(given[key])
            except Invalid as error:
                if is_empty(given[key]):  # templates pass one for "none", and AWS's helper does not mind of which sort
                    continue
                is_whole = False
                self.complain(position_in(given, (key, *error.path), given.position), f"{key}: {error}")
        for key, message in getattr(block, "conflicts", lambda _: ())(converted) if is_whole else ():
            self.complain(given.key_positions.get(key, parent.key_positions[name]), f"{key}: {message}")
        return {key: given[key] for key in converted}, converted


def names_in(mapping: Map) -> list[str]:
    return [name for name in mapping if name != TRANSFORM]
