"""The types of values in an Init block. CloudFormation turns numbers and booleans into text, so all may be text."""

from __future__ import annotations

import json
from typing import Any, Callable

from agent.steps.options import ARGUMENT, Invalid, Plain, ValueType, is_null, list_of, mapping_of, option


class Unknown(str):
    """What an intrinsic function will yield. Only a template holds these."""


def cfn_type(parse: Callable[[Any], Any]) -> ValueType:
    """A type that lets an unknown value pass, at whatever depth it is used."""
    return ValueType("", lambda value: value if isinstance(value, Unknown) else parse(value), {})


def key(kind: ValueType, default: Any) -> Any:
    """An option that the template gives."""
    return option(kind, "", default)


def given() -> Any:
    """An option that the translation works out."""
    return option(ValueType("", lambda value: value, {}), "", None, literal=True)


def is_true(value: Any) -> bool:
    return isinstance(value, str) and value.strip().lower() in ("true", "yes", "y", "1")


def is_empty(value: Any) -> bool:
    return value in ("", [], {})


def json_value(value: Any) -> Any:
    """A value as it was in the JSON that it was read from."""
    if isinstance(value, dict):
        return {name: json_value(item) for name, item in value.items()}
    if isinstance(value, list):
        return [json_value(item) for item in value]
    try:
        return json.loads(value) if isinstance(value, Plain) else value
    except ValueError:
        return str(value)


def whole_number(text: str, base: int, least: int, most: int) -> int | None:
    """By int(), as AWS's helpers read it, so "0o644", "+7" and " 7 " pass. None if it is no such number."""
    try:
        number = int(text, base)
    except ValueError:
        return None
    return number if least <= number <= most else None


def _id(value: Any) -> int | None:
    if value == "":
        return None
    if (number := whole_number(text := ARGUMENT.convert(value), 10, 0, (1 << 32) - 1)) is None:
        raise Invalid(f'must be a whole number, not "{text}"')
    return number


def _mode(value: Any) -> int | None:
    """The digits as written, whether or not they had quotes."""
    if value == "":
        return None
    if (mode := whole_number(text := ARGUMENT.convert(value), 8, 0, (1 << 32) - 1)) is None:
        raise Invalid(f'"{text}" is not an octal mode, such as "000644"')
    return mode


def _command(value: Any) -> str | tuple[str, ...]:
    if isinstance(value, dict):
        raise Invalid("must be text or a list")
    if value == []:
        raise Invalid("as a list must start with a program")
    return list_of(TEXT).convert(value) if isinstance(value, list) else str(TEXT.convert(value))


def _context(value: Any) -> Any:
    if is_empty(value):  # it still makes the text a template
        return {}
    if not isinstance(value, dict):
        raise Invalid("must be a mapping, such as {name: value}")
    return json_value(value)


def _names(value: Any) -> tuple[str, ...]:
    names = () if is_null(value) or is_empty(value) else list_of(TEXT).convert(value)
    return tuple(name if isinstance(name, Unknown) else str(name) for name in names if name)


TEXT = cfn_type(ARGUMENT.parse)
BOOLEAN = cfn_type(is_true)
ID = cfn_type(_id)
MODE = cfn_type(_mode)
COMMAND = cfn_type(_command)
CONTEXT = cfn_type(_context)
NAMES = cfn_type(_names)  # one, or a list; "" and [] are none
NAMES_BY_KEY = cfn_type(mapping_of(NAMES).parse)
ENVIRONMENT = cfn_type(mapping_of(TEXT).parse)
CONTENT = cfn_type(lambda value: json_value(value) if isinstance(value, (dict, list)) else str(value))
