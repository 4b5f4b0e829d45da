"""Checks a mapping against the options that a dataclass declares."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from agent.config.problems import Position, Problem
from agent.config.reader import Map, position_in
from agent.config.settings import EVIDENCE, STEPS
from agent.errors import suggestion
from agent.steps.options import Expression, Invalid, Option, options_of

# Go templates, as in `docker inspect -f '{{.Id}}'`, and other tools' Jinja do not match.
_OWN_EXPRESSION = re.compile(
    r"\{\{-?[ \t(]*((?:instance|host|vars|termination)(?:\.\w|\[)|(?:imds|tag|ssm|secret)[ \t]*\()[^\n}]{0,200}\}\}"
)

_ITEM = re.compile(r"\{\{-?[ \t(]*item\b[^\n}]{0,200}\}\}")


def is_expression(text: str) -> bool:
    return "{{" in text or "{%" in text


class BlockReader:
    def __init__(self) -> None:
        self.problems: list[Problem] = []
        self.used_vars: list[tuple[str, Position, bool]] = []  # the last is whether its absence is provided for
        self.has_item = False  # while a step with `each` is read

    def complain(self, position: Position, message: str, *, warning: bool = False) -> None:
        self.problems.append(Problem(position, message, warning))

    def read(self, block: type, given: Map, *, raw: bool = False, others: Iterable[str] = ()) -> dict[str, Any]:
        """The valid options, unconverted, with their expressions marked. `others` are keys that are not ours."""
        options, valid, converted = options_of(block), {}, {}
        for key in given:
            if key in options:
                try:
                    valid[key], converted[key] = self._value(options[key], given, raw)
                except Invalid as error:
                    position = position_in(given, (key, *error.path), given.position)
                    path = ".".join(str(part) for part in (key, *error.path) if isinstance(part, str))
                    self.complain(position, f"{path}: {error}")
            elif key not in others:
                choices = [*options, *others]
                advice = suggestion(key, choices) or f"the keys here are: {', '.join(choices)}"
                self.complain(given.key_positions[key], f'unknown key "{key}"; {advice}')
        missing = [option for option in options.values() if option.required and option.name not in given]
        for option in missing:
            if not any(suggestion(key, [option.name]) for key in given if key not in options):
                self.complain(given.position, f'"{option.name}" is missing; add it: {option.help}')
        if not missing and all(key in valid for key in given if key in options):
            for key, message in getattr(block, "conflicts", lambda _: ())(converted):
                self.complain(given.key_positions.get(key, given.position), f"{key}: {message}")
        return valid

    def check_expression(self, text: str, position: Position) -> None:
        from agent.config import expressions

        mistakes = list(expressions.mistakes(text, ["item"] if self.has_item else []))
        for mistake in mistakes:
            self.complain(position, mistake)
        if not mistakes:
            provided_for = bool(re.search(r"\|\s*d(efault)?\b|\bis\s+(not\s+|un)?defined", text))
            self.used_vars += [
                (n, position, provided_for) for n in expressions.references(expressions.parse(text), "vars")
            ]

    def _value(self, option: Option, given: Map, raw: bool) -> tuple[Any, Any]:
        value, position = given[option.name], given.positions[option.name]
        if option.type.block and isinstance(value, Map):
            value = self.read(option.type.block, value)
        elif option.literal or option.names_steps:
            if option.name not in ("when", "name") and is_expression(str(value)):
                raise Invalid("is needed before any step runs, so it cannot be an expression")
        elif not raw and (not option.type.block or option.type is EVIDENCE) and option.type is not STEPS:
            value = self._marked(
                value, position, option.type.shell and (option.name == "run" or isinstance(value, dict))
            )
        return value, option.type.convert(value)

    def _marked(self, value: Any, position: Position, shell: bool) -> Any:
        if isinstance(value, dict):
            return {key: self._marked(item, position_in(value, (key,), position), shell) for key, item in value.items()}
        if isinstance(value, list):
            return [self._marked(item, position_in(value, (i,), position), False) for i, item in enumerate(value)]
        if shell and (own := _OWN_EXPRESSION.search(value) or (self.has_item and _ITEM.search(value))):
            self.complain(
                position,
                f"shell text is never expanded, so that no value can become a command. Pass it beside the step's "
                f'other keys, as env: {{VALUE: "{own[0]}"}}, and write "$VALUE" here',
            )
        if shell or not is_expression(value):
            return value
        self.check_expression(value, position)
        return Expression(value)
