"""Checks a mapping against the options that a dataclass declares. Such a dataclass is called a block.

A step is one, and so are the config's top level and a setting such as `health`. An option's value may be a block too.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from agent.config.problems import Position, Problem
from agent.config.reader import Map, position_in
from agent.config.settings import EVIDENCE, STEPS
from agent.errors import suggestion
from agent.steps.options import Expression, Invalid, Option, options_of

# These find an expression that was meant for the agent in shell text, by the name with which it begins.
# Go templates, as in `docker inspect -f '{{.Id}}'`, and other tools' Jinja do not match.
_OPENING = r"\{\{-?[ \t(]*"
_REST = r"[^\n}]{0,200}\}\}"
_FIELD = r"(?:instance|host|vars|termination)(?:\.\w|\[)"
_FAILURE_FIELD = r"failure\.(?:step|code|message)\b"
_LOOKUP = r"(?:imds|tag|ssm|secret)[ \t]*\("
_AGENT_EXPRESSION = re.compile(f"{_OPENING}(?:{_FIELD}|{_FAILURE_FIELD}|{_LOOKUP}){_REST}")
_ITEM_EXPRESSION = re.compile(rf"{_OPENING}item\b{_REST}")

_DEFAULT_OR_DEFINED = re.compile(r"\|\s*d(efault)?\b|\bis\s+(not\s+|un)?defined")


class VarUse(NamedTuple):
    """A mention of `vars.NAME`. Whether that var exists is known only once every included file has been read."""

    name: str
    position: Position
    may_be_undefined: bool  # The expression has a default, or tests whether something is defined.


class StepTraits(NamedTuple):
    """What the step around an expression has, as that decides the names it may use. A setting has none of these."""

    has_each: bool = False  # With `each`, an expression may name `item`.
    has_always: bool = False  # With `always`, an expression may name `failure`.
    has_when: bool = False  # With `when`, the step may be meant only for runs that have failed.

    def extra_names(self) -> list[str]:
        names = []
        if self.has_each:
            names.append("item")
        if self.has_always:
            names.append("failure")
        return names


def is_expression(text: str) -> bool:
    return "{{" in text or "{%" in text


def conflicts_in(block: type, values: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return a key and a message for options that are each valid, but wrong together."""
    if not hasattr(block, "conflicts"):
        return []
    return list(block.conflicts(values))


def _may_hold_expressions(option: Option) -> bool:
    if option.type is STEPS:  # Each step is read later, as a block of its own.
        return False
    if option.type.block:
        # Here a block has its short form, such as `evidence: URL`. Only that one may be an expression.
        return option.type is EVIDENCE
    return True


class BlockReader:
    """A mistake does not raise. It is added to `problems`, so that the user sees them all at once."""

    def __init__(self) -> None:
        self.problems: list[Problem] = []
        self.var_uses: list[VarUse] = []

    def complain(self, position: Position, message: str, *, warning: bool = False) -> None:
        self.problems.append(Problem(position, message, warning))

    def read(
        self, block: type, given: Map, traits: StepTraits, *, raw: bool = False, other_keys: Iterable[str] = ()
    ) -> dict[str, Any]:
        """Return the valid options as they are written, but with each text that is to be expanded as an Expression.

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
                value = self._read_option(options[key], given, traits, raw)
                converted[key] = options[key].type.convert(value)
                valid[key] = value
            except Invalid as error:
                self._report_invalid_value(given, key, error)
                has_invalid_value = True

        missing = [option for option in options.values() if option.required and option.name not in given]
        unknown_keys = [key for key in given if key not in options]
        for option in missing:
            self._report_missing(given, option, unknown_keys)

        if not missing and not has_invalid_value:
            for key, message in conflicts_in(block, converted):
                self.complain(given.key_positions.get(key, given.position), f"{key}: {message}")

        return valid

    def check_expression(self, text: str, position: Position, traits: StepTraits) -> None:
        # Jinja is slow to load, so a config with no expression never loads it.
        from agent.config import expressions

        mistakes = list(expressions.mistakes(text, traits.extra_names()))
        for mistake in mistakes:
            self.complain(position, mistake)
        if mistakes:
            return

        may_be_undefined = bool(_DEFAULT_OR_DEFINED.search(text))
        requires_failure = not may_be_undefined and expressions.uses_outer_name(text, "failure")
        if requires_failure and not traits.has_when:
            self.complain(position, "this would fail every good boot: begin its `when` with `failure is defined`")
        for name in expressions.references(expressions.parse(text), "vars"):
            self.var_uses.append(VarUse(name, position, may_be_undefined))

    def _report_unknown_key(self, given: Map, key: str, choices: list[str]) -> None:
        advice = suggestion(key, choices) or f"the keys here are: {', '.join(choices)}"
        self.complain(given.key_positions[key], f'unknown key "{key}"; {advice}')

    def _report_missing(self, given: Map, option: Option, unknown_keys: list[str]) -> None:
        """An option that is only misspelt has been reported already, as an unknown key."""
        is_misspelt = any(suggestion(key, [option.name]) for key in unknown_keys)
        if not is_misspelt:
            self.complain(given.position, f'"{option.name}" is missing; add it: {option.help}')

    def _report_invalid_value(self, given: Map, key: str, error: Invalid) -> None:
        path = (key, *error.path)
        dotted_keys = ".".join(part for part in path if isinstance(part, str))
        self.complain(position_in(given, path, given.position), f"{dotted_keys}: {error}")

    def _read_option(self, option: Option, given: Map, traits: StepTraits, raw: bool) -> Any:
        value = given[option.name]
        if option.type.block and isinstance(value, Map):
            return self.read(option.type.block, value, traits)

        if option.literal or option.names_steps:
            may_hold_braces = option.name in ("when", "name")  # `when` has a check of its own, and a name is only text.
            if is_expression(str(value)) and not may_hold_braces:
                raise Invalid("is needed before any step runs, so it cannot be an expression")
            return value

        if raw or not _may_hold_expressions(option):
            return value

        # `run` is always a command. In `wait: URL` the text is an address, and only `wait: {run: ...}` has a command.
        holds_command = option.name == "run" or isinstance(value, dict)
        is_shell = option.type.shell and holds_command
        return self._mark_expressions(value, given.positions[option.name], traits, is_shell=is_shell)

    def _mark_expressions(self, value: Any, position: Position, traits: StepTraits, *, is_shell: bool) -> Any:
        """Return a copy in which each text that is to be expanded is an Expression."""
        if isinstance(value, dict):
            mapping = {}
            for key, item in value.items():
                item_position = position_in(value, (key,), position)
                mapping[key] = self._mark_expressions(item, item_position, traits, is_shell=is_shell)
            return mapping

        if isinstance(value, list):
            items = []
            for index, item in enumerate(value):
                item_position = position_in(value, (index,), position)
                # A command that is a list is an argv, which no shell reads.
                items.append(self._mark_expressions(item, item_position, traits, is_shell=False))
            return items

        if is_shell:
            self._check_shell_text(value, position, traits)
            return value

        if not is_expression(value):
            return value
        self.check_expression(value, position, traits)
        return Expression(value)

    def _check_shell_text(self, text: str, position: Position, traits: StepTraits) -> None:
        match = _AGENT_EXPRESSION.search(text)
        if not match and traits.has_each:
            match = _ITEM_EXPRESSION.search(text)
        if match:
            self.complain(
                position,
                "shell text is never expanded, so that no value can become a command. Pass it beside the step's "
                f'other keys, as env: {{VALUE: "{match[0]}"}}, and write "$VALUE" here',
            )
