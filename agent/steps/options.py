"""Options as data. Validation, the JSON Schema and the reference all come from these declarations."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, Callable, NamedTuple
from urllib.parse import urlsplit

from agent.durations import parse_duration
from agent.errors import suggestion

LARGEST_TEMPLATE = 4 << 20
_TRUE_WORDS = ("true", "yes", "on")
_FALSE_WORDS = ("false", "no", "off")


class Plain(str):
    """A scalar that had no quotes, as it was typed. Its option's type says what it means; YAML does not."""


class Expression(str):
    """Text that is expanded before use. No other string ever is."""


class Invalid(ValueError):
    """A value does not fit its type. The message is written to follow the option's name."""

    def __init__(self, message: str, path: tuple[object, ...] = ()) -> None:
        super().__init__(message)
        self.path = path  # The keys and indexes that lead to the bad part.


class ValueType(NamedTuple):
    label: str
    parse: Callable[[Any], Any]
    schema: Mapping[str, Any]
    shell: bool = False  # If so, a string here or under `run` is shell text, and is never expanded.
    block: type | None = None  # The dataclass that a mapping here is read into.

    def convert(self, value: Any) -> Any:
        """Parse a value, or raise Invalid. An expression passes as it is, and is converted once it is expanded."""
        if isinstance(value, Expression):
            return value
        try:
            return self.parse(value)
        except Invalid:
            raise
        except ValueError as error:
            raise Invalid(str(error)) from None


class Option(NamedTuple):
    name: str  # The key in the config.
    attribute: str  # The field of the dataclass.
    type: ValueType
    help: str
    default: Any
    literal: bool  # If so, it is needed before any step runs, and cannot be an expression.
    names_steps: bool  # If so, it holds the names of steps that must finish first.

    @property
    def required(self) -> bool:
        return self.default is dataclasses.MISSING


def option(
    type: ValueType,
    help: str,
    default: Any = dataclasses.MISSING,
    *,
    literal: bool = False,
    names_steps: bool = False,
) -> Any:
    """Declare an option as a field. A trailing underscore in its name, as in `as_`, is not part of the key."""
    # The names are not known until the class has been made, so `options_of` fills them in.
    unnamed = Option("", "", type, help, default, literal, names_steps)
    return dataclasses.field(default=default, metadata={"option": unnamed})


def options_of(block: type) -> dict[str, Option]:
    """Return a dataclass's options by key. Another function has the cache, as mypy refuses a class as its argument."""
    return _options_of(block)


@functools.cache
def _options_of(block: type) -> dict[str, Option]:
    options = {}
    for field in dataclasses.fields(block):
        if "option" in field.metadata:
            name = field.name.rstrip("_")
            options[name] = field.metadata["option"]._replace(name=name, attribute=field.name)
    return options


def is_null(value: object) -> bool:
    if isinstance(value, Plain):
        return value in ("", "~", "null")
    return value is None


def as_text(value: object) -> str:
    if isinstance(value, str):
        return str(value)
    if value is None:
        return ""
    return json.dumps(value, ensure_ascii=False)


def _parse_text(value: Any) -> str:
    if isinstance(value, list):
        raise Invalid("must be text, not a list: put it in quotes")
    if isinstance(value, dict):
        raise Invalid("must be text, not a mapping: put it in quotes")
    if isinstance(value, Plain) and is_null(value):
        raise Invalid('has no value: write "" for empty text, or put the word in quotes')
    return as_text(value)


def _parse_line(value: Any) -> str:
    text = _parse_text(value)
    if not text.strip():
        raise Invalid("must not be empty")
    if re.search("[\0\n\r]", text):
        raise Invalid("must be one line")
    return text


def _parse_argument(value: Any) -> str:
    text = _parse_text(value)
    if "\0" in text:
        raise Invalid("cannot hold a NUL character")
    return text


def _parse_path(value: Any) -> str:
    text = _parse_line(value)
    if not text.startswith("/"):
        raise Invalid(f'"{text}" must be an absolute path')
    return text


def _parse_boolean(value: Any) -> bool:
    word = _parse_text(value).lower()
    if word in _TRUE_WORDS:
        return True
    if word in _FALSE_WORDS:
        return False
    raise Invalid(f'must be true or false, not "{value}"')


def _parse_mode(value: Any) -> int:
    is_quoted = isinstance(value, str) and not isinstance(value, Plain)
    if not is_quoted:
        digits = value if re.fullmatch("[0-7]{3,4}", str(value)) else "644"
        raise Invalid(f'must be quoted, as YAML tools disagree on such numbers: mode: "{digits:0>4}"')
    if not re.fullmatch("0?[0-7]{3,4}", value):
        raise Invalid(f'"{value}" is not an octal mode, such as "0644"')
    return int(value, 8)


def _parse_data(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _parse_data(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_parse_data(item) for item in value]
    if isinstance(value, Plain):
        return _parse_plain(value)
    return value


def _parse_plain(text: Plain) -> Any:
    """A plain scalar is a number or a boolean only if it would be written back just as it was typed."""
    if is_null(text):
        return None
    try:
        parsed = json.loads(text)
    except ValueError:
        return str(text)

    is_finite_float = isinstance(parsed, float) and math.isfinite(parsed)
    is_number_or_boolean = is_finite_float or isinstance(parsed, int)
    if is_number_or_boolean and json.dumps(parsed) == text:
        return parsed
    return str(text)


def _convert_each(item: ValueType, values: Mapping[Any, Any]) -> dict[Any, Any]:
    converted = {}
    for key, value in values.items():
        try:
            converted[key] = item.convert(value)
        except Invalid as error:
            raise Invalid(str(error), (key, *error.path)) from None
    return converted


def _convert_items(item: ValueType, values: Sequence[Any]) -> tuple[Any, ...]:
    by_index = dict(enumerate(values))
    return tuple(_convert_each(item, by_index).values())


def matching(label: str, pattern: str, example: str) -> ValueType:
    def parse(value: Any) -> str:
        text = _parse_line(value)
        if not re.fullmatch(pattern, text):
            raise Invalid(f'"{text}" is not valid: write {example}')
        return text

    return ValueType(label, parse, {"type": ["string", "integer"], "pattern": f"^(?:{pattern})$"})


def whole_number(least: int, most: int) -> ValueType:
    def parse(value: Any) -> int:
        text = _parse_text(value)
        is_number = re.fullmatch("[0-9]{1,18}", text)
        if is_number and least <= int(text) <= most:
            return int(text)
        raise Invalid(f'must be a whole number from {least} to {most}, not "{text}"')

    return ValueType("number", parse, {"type": "integer", "minimum": least, "maximum": most})


def one_of(*choices: str) -> ValueType:
    def parse(value: Any) -> str:
        text = _parse_text(value)
        if text in choices:
            return text

        message = f'must be {" or ".join(choices)}, not "{text}"'
        advice = suggestion(text, list(choices))
        if advice:
            message += f"; {advice}"
        raise Invalid(message)

    label = " or ".join(f"`{choice}`" for choice in choices)
    return ValueType(label, parse, {"enum": list(choices)})


def list_of(item: ValueType) -> ValueType:
    """A list of one item may be written without its brackets."""

    def parse(value: Any) -> tuple[Any, ...]:
        if isinstance(value, (list, tuple)):
            return _convert_items(item, value)
        return (item.convert(value),)

    schema = {"anyOf": [item.schema, {"type": "array", "items": item.schema}]}
    return ValueType(f"list of {item.label}", parse, schema)


def mapping_of(item: ValueType, key: ValueType | None = None) -> ValueType:
    def parse(value: Any) -> dict[str, Any]:
        if is_null(value):
            return {}
        if not isinstance(value, dict):
            raise Invalid("must be a mapping, such as {NAME: value}")
        if key:
            _convert_each(key, {name: str(name) for name in value})  # This raises if a key is not valid.
        converted = _convert_each(item, value)
        return {str(name): converted[name] for name in converted}

    schema: dict[str, Any] = {"type": ["object", "null"], "additionalProperties": item.schema}
    if key:
        schema["propertyNames"] = {"pattern": key.schema["pattern"]}
    return ValueType("mapping", parse, schema)


def url(*schemes: str) -> ValueType:
    prefixes = tuple(f"{scheme}://" for scheme in schemes)
    label = " or ".join(prefixes)

    def parse(value: Any) -> str:
        text = _parse_line(value)
        if not text.startswith(prefixes):
            raise Invalid(f"must start with {label}")

        if text.startswith("s3://"):
            if not re.match(r"s3://([A-Za-z0-9._-]{1,255}(/|$)|arn:[^/]*:accesspoint[/:])", text):
                raise Invalid("needs a bucket's name after s3://")
            return text

        address = urlsplit(text)
        if not address.hostname or address.port == 0:
            raise Invalid("needs a host after ://")
        return text

    return ValueType(f"{label} URL", parse, {"type": "string", "pattern": f"^({'|'.join(schemes)})://"})


def _parse_pause(value: Any) -> float:
    return parse_duration(_parse_text(value))


def _parse_duration(value: Any) -> float:
    seconds = _parse_pause(value)
    if not seconds:
        raise Invalid("must be more than zero")
    return seconds


def _parse_command(value: Any) -> str | tuple[str, ...]:
    if isinstance(value, dict):
        raise Invalid('must be text or a list. A command that holds ": " needs quotes, or a block after "run: |"')
    if isinstance(value, list):
        return _parse_argv(value)

    script = _parse_argument(value)
    if not script.strip():
        raise Invalid("must not be empty")
    return script


def _parse_argv(values: list[Any]) -> tuple[str, ...]:
    argv = _convert_items(ARGUMENT, values)
    program = argv[0] if argv else ""
    if not program or program.startswith(("-", "!")):
        raise Invalid("as a list must start with a program. A shell test such as [ -f x ] needs quotes around it")
    return argv


_SCALAR = {"type": ["string", "number", "boolean"]}
TEXT = ValueType("text", _parse_text, _SCALAR)
LINE = ValueType("text", _parse_line, _SCALAR)
ARGUMENT = ValueType("text", _parse_argument, _SCALAR)
PATH = ValueType("path", _parse_path, {"type": "string", "pattern": "^/"})
BOOLEAN = ValueType("boolean", _parse_boolean, {"type": "boolean"})
MODE = ValueType("quoted octal", _parse_mode, {"type": "string", "pattern": "^0?[0-7]{3,4}$"})

_DURATION = r"^([0-9.]+[dhmsDHMS]?|[Pp][Tt]?[0-9.]+[dhmsDHMS][Tt]?)([0-9.]+[hmsHMS])*$"
DURATION = ValueType("duration", _parse_duration, {"type": ["string", "number"], "pattern": _DURATION, "minimum": 0})
PAUSE = ValueType("duration", _parse_pause, DURATION.schema)

DATA = ValueType("any", _parse_data, {})
COMMAND = ValueType(
    "script or list", _parse_command, {"anyOf": [_SCALAR, {"type": "array", "items": _SCALAR}]}, shell=True
)
IDENTIFIER = matching("name", "[A-Za-z_][A-Za-z0-9_]*", "letters, digits and _, with no digit first")

_ACCOUNT = r"[A-Za-z0-9_][A-Za-z0-9_.@$-]*"
ACCOUNT = matching("name", _ACCOUNT, "a name such as app")
OWNER = matching("user or user:group", f"{_ACCOUNT}|({_ACCOUNT})?:{_ACCOUNT}", "app, app:app or :app")
ENVIRONMENT = mapping_of(ARGUMENT, IDENTIFIER)
