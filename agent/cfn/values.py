"""The types of values in an Init block. CloudFormation turns numbers and booleans into text, so all may be text."""

from __future__ import annotations

import json
from typing import Any, Callable

from agent.steps.options import ARGUMENT, Invalid, Plain, ValueType, is_null, list_of, mapping_of, option

_LARGEST_UINT32 = 2**32 - 1


class Unknown(str):
    """Stands for what an intrinsic function will yield. Only a template holds these."""


def key(kind: ValueType, default: Any) -> Any:
    """Declare an option that is a key in the template."""
    return option(kind, "", default)


def derived() -> Any:
    """Declare an option that the translation works out, and that the template cannot set."""
    return option(ValueType("", lambda value: value, {}), "", None, literal=True)


def is_true(value: Any) -> bool:
    return isinstance(value, str) and value.strip().lower() in ("true", "yes", "y", "1")


def is_empty(value: Any) -> bool:
    return value in ("", [], {})


def is_known_text(value: Any) -> bool:
    """Tell whether this is text that can be checked: it is not empty, and no function will yield it."""
    return isinstance(value, str) and value != "" and not isinstance(value, Unknown)


def whole_number(text: str, base: int, least: int, most: int) -> int | None:
    """Parse a number in that range, or return None. AWS's helpers use int() too, so "0o644", "+7" and " 7 " pass."""
    try:
        number = int(text, base)
    except ValueError:
        return None
    return number if least <= number <= most else None


def _cfn_type(parse: Callable[[Any], Any]) -> ValueType:
    """Return a type that lets an unknown value pass, at whatever depth it is used."""

    def parse_unless_unknown(value: Any) -> Any:
        return value if isinstance(value, Unknown) else parse(value)

    return ValueType("", parse_unless_unknown, {})


def _as_json_data(value: Any) -> Any:
    """Return a value as it was in the JSON that it was read from, where a number or a boolean had no quotes."""
    if isinstance(value, dict):
        return {name: _as_json_data(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_as_json_data(item) for item in value]
    if not isinstance(value, Plain):  # Plain is text that had no quotes.
        return value
    try:
        return json.loads(value)
    except ValueError:
        return str(value)


def _parse_id(value: Any) -> int | None:
    if value == "":
        return None
    text = ARGUMENT.convert(value)
    number = whole_number(text, base=10, least=0, most=_LARGEST_UINT32)
    if number is None:
        raise Invalid(f'must be a whole number, not "{text}"')
    return number


def _parse_mode(value: Any) -> int | None:
    """The digits are octal, whether or not they had quotes."""
    if value == "":
        return None
    text = ARGUMENT.convert(value)
    mode = whole_number(text, base=8, least=0, most=_LARGEST_UINT32)
    if mode is None:
        raise Invalid(f'"{text}" is not an octal mode, such as "000644"')
    return mode


def _parse_command(value: Any) -> str | tuple[str, ...]:
    if isinstance(value, dict):
        raise Invalid("must be text or a list")
    if not isinstance(value, list):
        return str(TEXT.convert(value))
    if not value:
        raise Invalid("as a list must start with a program")
    return tuple(list_of(TEXT).convert(value))


def _parse_content(value: Any) -> Any:
    if isinstance(value, (dict, list)):
        return _as_json_data(value)
    return str(value)


def _parse_context(value: Any) -> Any:
    # An empty context still makes the text a template.
    if is_empty(value):
        return {}
    if not isinstance(value, dict):
        raise Invalid("must be a mapping, such as {name: value}")
    return _as_json_data(value)


def _parse_names(value: Any) -> tuple[str, ...]:
    """Take one name or a list of them. "" and [] are no names."""
    if is_null(value) or is_empty(value):
        return ()

    names: list[str] = []
    for name in list_of(TEXT).convert(value):
        if isinstance(name, Unknown):
            names.append(name)
        elif name:
            names.append(str(name))
    return tuple(names)


TEXT = _cfn_type(ARGUMENT.parse)
BOOLEAN = _cfn_type(is_true)
ID = _cfn_type(_parse_id)
MODE = _cfn_type(_parse_mode)
COMMAND = _cfn_type(_parse_command)
CONTENT = _cfn_type(_parse_content)
CONTEXT = _cfn_type(_parse_context)
NAMES = _cfn_type(_parse_names)
NAMES_BY_KEY = _cfn_type(mapping_of(NAMES).parse)
ENVIRONMENT = _cfn_type(mapping_of(TEXT).parse)
