"""Checks a mapping against the options that a dataclass declares. Such a dataclass is called a block."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from agent.config.problems import Position, Problem
from agent.config.reader import Map, position_in
from agent.config.settings import EVIDENCE, STEPS
from agent.errors import suggestion
from agent.steps.options import Expression, Invalid, Option, options_of

# Go templates, as in `docker inspect -f '{{.Id}}'`, and other tools' Jinja do not match.
_AGENT_EXPRESSION = re.compile(
    r"\{\{-?[ \t(]*"
    r"((?:instance|host|vars|termination)(?:\.\w|\[)|failure\.(?:step|code|message)\b|(?:imds|tag|ssm|secret)[ \t]*\()"
    r"[^\n}]{0,200}\}\}"
)
_ITEM_EXPRESSION = re.compile(r"\{\{-?[ \t(]*item\b[^\n}]{0,200}\}\}")
_DEFAULT_OR_DEFINED = re.compile(r"\|\s*d(efault)?\b|\bis\s+(not\s+|un)?defined")


class VarUse(NamedTuple):
    name: str
    position: Position
    may_be_undefined: bool  # The expression has a default, or tests whether something is defined.


class Context(NamedTuple):
    """What the place where an expression stands means for the names in it. The default is for the config's settings."""

    has_item: bool = False  # It is in a step with `each`, so it may name `item`.
    has_failure: bool = False  # It is in a step with `always`, so it may name `failure`.
    is_conditional: bool = False  # Its step has `when`, which may keep that step to runs that have failed.

    def extra_names(self) -> list[str]:
        names = []
        if self.has_item:
            names.append("item")
        if self.has_failure:
            names.append("failure")
        return names


def is_expression(text: str) -> bool:
    return "{{" in text or "{%" in text


def conflicts_in(block: type, values: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return a key and a message for options that are each valid, but wrong together."""
    if not hasattr(block, "conflicts"):
        return []
    return list(block.conflicts(values))


class BlockReader:
    """It raises for no mistake, but gathers each in `problems`."""

    def __init__(self) -> None:
        self.problems: list[Problem] = []
        self.var_uses: list[VarUse] = []

    def complain(self, position: Position, message: str, *, warning: bool = False) -> None:
        self.problems.append(Problem(position, message, warning))

    def read(
        self, block: type, given: Map, context: Context, *, raw: bool = False, other_keys: Iterable[str] = ()
    ) -> dict[str, Any]:
        """Return the valid options, unconverted, with their expressions marked.

        With `raw`, no text is an expression. `other_keys` may stand in the mapping too, and are left to the caller.
        """
        options = options_of(block)
        valid = {}
        converted = {}
        has_invalid_value = False

        for key in given:
            if key not in options:
                if key not in other_keys:
                    self._report_unknown_key(given, key, [*options, *other_keys])
                continue
            try:
                value = self._read_option(options[key], given, context, raw)
                converted[key] = options[key].type.convert(value)
                valid[key] = value
            except Invalid as error:
                self._report_invalid_value(given, key, error)
                has_invalid_value = True

        missing = [option for option in options.values() if option.required and option.name not in given]
        for option in missing:
            is_misspelt = any(suggestion(key, [option.name]) for key in given if key not in options)
            if not is_misspelt:
                self.complain(given.position, f'"{option.name}" is missing; add it: {option.help}')

        if not missing and not has_invalid_value:
            for key, message in conflicts_in(block, converted):
                self.complain(given.key_positions.get(key, given.position), f"{key}: {message}")

        return valid

    def check_expression(self, text: str, position: Position, context: Context) -> None:
        # Jinja is slow to load, so a config with no expression never loads it.
        from agent.config import expressions

        mistakes = list(expressions.mistakes(text, context.extra_names()))
        for mistake in mistakes:
            self.complain(position, mistake)
        if mistakes:
            return

        may_be_undefined = bool(_DEFAULT_OR_DEFINED.search(text))
        requires_failure = not may_be_undefined and expressions.is_free("failure", text)
        if requires_failure and not context.is_conditional:
            self.complain(position, "this would fail every good boot: begin its `when` with `failure is defined`")
        for name in expressions.references(expressions.parse(text), "vars"):
            self.var_uses.append(VarUse(name, position, may_be_undefined))

    def _report_unknown_key(self, given: Map, key: str, choices: list[str]) -> None:
        advice = suggestion(key, choices) or f"the keys here are: {', '.join(choices)}"
        self.complain(given.key_positions[key], f'unknown key "{key}"; {advice}')

    def _report_invalid_value(self, given: Map, key: str, error: Invalid) -> None:
        path = (key, *error.path)
        dotted_keys = ".".join(part for part in path if isinstance(part, str))
        self.complain(position_in(given, path, given.position), f"{dotted_keys}: {error}")

    def _read_option(self, option: Option, given: Map, context: Context, raw: bool) -> Any:
        value = given[option.name]
        if option.type.block and isinstance(value, Map):
            return self.read(option.type.block, value, context)

        if option.literal or option.names_steps:
            may_hold_braces = option.name in ("when", "name")  # `when` has a check of its own, and a name is only text.
            if is_expression(str(value)) and not may_hold_braces:
                raise Invalid("is needed before any step runs, so it cannot be an expression")
            return value

        if raw or option.type is STEPS:
            return value
        # Of the blocks, only `evidence` has a short form that may be an expression.
        if option.type.block and option.type is not EVIDENCE:
            return value

        # A probe's text is an address. Only in its mapping form does it hold a command.
        holds_command = option.name == "run" or isinstance(value, dict)
        is_shell = option.type.shell and holds_command
        return self._mark_expressions(value, given.positions[option.name], context, is_shell=is_shell)

    def _mark_expressions(self, value: Any, position: Position, context: Context, *, is_shell: bool) -> Any:
        """Return a copy in which each text that is to be expanded is an Expression."""
        if isinstance(value, dict):
            mapping = {}
            for key, item in value.items():
                item_position = position_in(value, (key,), position)
                mapping[key] = self._mark_expressions(item, item_position, context, is_shell=is_shell)
            return mapping

        if isinstance(value, list):
            items = []
            for index, item in enumerate(value):
                item_position = position_in(value, (index,), position)
                # A command that is a list is an argv, which no shell reads.
                items.append(self._mark_expressions(item, item_position, context, is_shell=False))
            return items

        if is_shell:
            self._check_shell_text(value, position, context)
            return value

        if not is_expression(value):
            return value
        self.check_expression(value, position, context)
        return Expression(value)

    def _check_shell_text(self, text: str, position: Position, context: Context) -> None:
        match = _AGENT_EXPRESSION.search(text)
        if not match and context.has_item:
            match = _ITEM_EXPRESSION.search(text)
        if match:
            self.complain(
                position,
                "shell text is never expanded, so that no value can become a command. Pass it beside the step's "
                f'other keys, as env: {{VALUE: "{match[0]}"}}, and write "$VALUE" here',
            )
