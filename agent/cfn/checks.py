"""Checks the mappings of an Init block. What AWS's helper would ignore is a warning here."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

from agent.cfn.values import Unknown, is_empty
from agent.config.blocks import conflicts_in
from agent.config.problems import Position, Problem
from agent.config.reader import Map, position_in
from agent.errors import suggestion
from agent.steps.options import Invalid, is_null, options_of

TRANSFORM = "Fn::Transform"  # As a key, this stands for keys that cannot be known.


class Options(NamedTuple):
    """The valid options of one entry."""

    written: dict[str, Any]
    converted: dict[str, Any]


class Checker:
    def __init__(self) -> None:
        self.problems: list[Problem] = []

    def complain(self, position: Position, message: str, *, warning: bool = False) -> None:
        self.problems.append(Problem(position, message, warning))

    def mapping(self, parent: Map, key: str) -> Map:
        """Return the mapping under that key. One that is absent, unknown or wrong reads as empty."""
        value = parent.get(key)
        if isinstance(value, Map):
            return value
        if not _may_stand_for_mapping(value):
            self.complain(parent.positions[key], f'"{key}" must be a mapping')
        return Map(parent.positions.get(key, parent.position))

    def known_keys(self, given: Map, known: Collection[str], what: str = "key") -> list[str]:
        """Return the keys that are known, and warn of the others."""
        for key in names_in(given):
            if key not in known:
                message = f'the {what} "{key}" is ignored; {_advice_for_unknown_key(key, known)}'
                self.complain(given.key_positions[key], message, warning=True)
        return [key for key in given if key in known]

    def options(self, block: type, parent: Map, name: str) -> Options:
        """Read the entry of that name by the options that the dataclass `block` declares."""
        given = self.mapping(parent, name)
        declared = {key: option for key, option in options_of(block).items() if not option.literal}

        converted = {}
        has_invalid_value = False
        for key in self.known_keys(given, declared):
            value = given[key]
            if value != "" and is_null(value):
                continue
            try:
                converted[key] = declared[key].type.convert(value)
            except Invalid as error:
                # Templates pass an empty value for "none", and AWS's helper does not mind of which sort it is.
                if is_empty(value):
                    continue
                has_invalid_value = True
                self.complain(position_in(given, (key, *error.path), given.position), f"{key}: {error}")

        if _are_all_keys_known(parent[name]) and not has_invalid_value:
            for key, message in conflicts_in(block, converted):
                self.complain(given.key_positions.get(key, parent.key_positions[name]), f"{key}: {message}")

        written = {key: given[key] for key in converted}
        return Options(written, converted)


def names_in(mapping: Map) -> list[str]:
    return [name for name in mapping if name != TRANSFORM]


def _may_stand_for_mapping(value: Any) -> bool:
    return not value or is_null(value) or isinstance(value, Unknown)


def _are_all_keys_known(entry: Any) -> bool:
    if isinstance(entry, Map):
        return TRANSFORM not in entry
    return _may_stand_for_mapping(entry) and not isinstance(entry, Unknown)


def _advice_for_unknown_key(key: str, known: Collection[str]) -> str:
    # `suggestion` compares in lower case, and these keys are in camel case.
    advice = suggestion(key, [name.lower() for name in known])
    for name in known:
        if f'"{name.lower()}"' in advice:
            return f'did you mean "{name}"?'
    return f"known here: {', '.join(known)}"
