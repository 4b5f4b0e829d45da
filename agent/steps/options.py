"""Options as data. Validation, the JSON Schema and the reference all come from these declarations."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import re
from collections.abc import Mapping
from typing import Any, Callable, NamedTuple
from urllib.parse import urlsplit

from agent.durations import parse_duration
from agent.errors import suggestion

LARGEST_TEMPLATE = 4 << 20


class Plain(str):
    """A scalar that had no quotes, as it was typed. Its option's type says what it means; YAML does not."""


class Expression(str):
    """Text that is expanded before use. No other string ever is."""


class Invalid(ValueError):
    def __init__(self, message: str, path: tuple[object, ...] = ()) -> None:
        super().__init__(message)
        self.path = path  # the keys and indexes that lead to the bad part


class ValueType(NamedTuple):
    label: str
    parse: Callable[[Any], Any]
    schema: Mapping[str, Any]
    shell: bool = False  # a string here, or under `run`, is shell text and never expanded
    block: type | None = None  # the dataclass that a mapping here is read by

    def convert(self, value: Any) -> Any:
        """Raises Invalid. What is not expanded yet passes, to be converted when it is."""
        if isinstance(value, Expression):
            return value
        try:
            return self.parse(value)
        except Invalid:
            raise
        except ValueError as error:
            raise Invalid(str(error)) from None


class Option(NamedTuple):
    name: str  # in the config
    attribute: str
    type: ValueType
    help: str
    default: Any
    literal: bool  # needed before any step runs, so it cannot be an expression
    names_steps: bool  # holds names of steps that must finish first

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
    """A dataclass field. A trailing underscore in its name, as in `as_`, is not part of the key."""
    return dataclasses.field(default=default, metadata={"option": (type, help, default, literal, names_steps)})


def options_of(block: type) -> dict[str, Option]:
    return _options_of(block)


@functools.cache
def _options_of(block: type) -> dict[str, Option]:
    fields = [field for field in dataclasses.fields(block) if "option" in field.metadata]
    return {f.name.rstrip("_"): Option(f.name.rstrip("_"), f.name, *f.metadata["option"]) for f in fields}


def is_null(value: object) -> bool:
    return value is None or (isinstance(value, Plain) and value in ("", "~", "null"))


def as_text(value: object) -> str:
    if isinstance(value, str):
        return str(value)
    return "" if value is None else json.dumps(value, ensure_ascii=False)


def _text(value: Any) -> str:
    if isinstance(value, (dict, list)):
        raise Invalid(f"must be text, not a {'list' if isinstance(value, list) else 'mapping'}: put it in quotes")
    if isinstance(value, Plain) and is_null(value):
        raise Invalid('has no value: write "" for empty text, or put the word in quotes')
    return as_text(value)


def _line(value: Any) -> str:
    text = _text(value)
    if not text.strip():
        raise Invalid("must not be empty")
    if re.search("[\0\n\r]", text):
        raise Invalid("must be one line")
    return text


def _argument(value: Any) -> str:
    if "\0" in (text := _text(value)):
        raise Invalid("cannot hold a NUL character")
    return text


def _path(value: Any) -> str:
    if not (text := _line(value)).startswith("/"):
        raise Invalid(f'"{text}" must be an absolute path')
    return text


def _boolean(value: Any) -> bool:
    word = _text(value).lower()
    if word not in ("true", "yes", "on", "false", "no", "off"):
        raise Invalid(f'must be true or false, not "{value}"')
    return word in ("true", "yes", "on")


def _mode(value: Any) -> int:
    if isinstance(value, Plain) or not isinstance(value, str):
        digits = value if re.fullmatch("[0-7]{3,4}", str(value)) else "644"
        raise Invalid(f'must be quoted, as YAML tools disagree on such numbers: mode: "{digits:0>4}"')
    if not re.fullmatch("0?[0-7]{3,4}", value):
        raise Invalid(f'"{value}" is not an octal mode, such as "0644"')
    return int(value, 8)


def _data(value: Any) -> Any:
    """A plain scalar is a number, a boolean or null only if it would be written back just as it was typed."""
    if isinstance(value, dict):
        return {str(key): _data(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_data(item) for item in value]
    if not isinstance(value, Plain):
        return value
    if is_null(value):
        return None
    try:
        typed = json.loads(value)
    except ValueError:
        return str(value)
    exact = isinstance(typed, (int, float)) and json.dumps(typed) == value and abs(typed) != math.inf and typed == typed
    return typed if exact else str(value)


def _each(item: ValueType, values: Mapping[Any, Any]) -> dict[Any, Any]:
    converted = {}
    for key, value in values.items():
        try:
            converted[key] = item.convert(value)
        except Invalid as error:
            raise Invalid(str(error), (key, *error.path)) from None
    return converted


def matching(label: str, pattern: str, example: str) -> ValueType:
    def parse(value: Any) -> str:
        if not re.fullmatch(pattern, text := _line(value)):
            raise Invalid(f'"{text}" is not valid: write {example}')
        return text

    return ValueType(label, parse, {"type": ["string", "integer"], "pattern": f"^(?:{pattern})$"})


def whole_number(least: int, most: int) -> ValueType:
    def parse(value: Any) -> int:
        text = _text(value)
        if not re.fullmatch("[0-9]{1,18}", text) or not least <= int(text) <= most:
            raise Invalid(f'must be a whole number from {least} to {most}, not "{text}"')
        return int(text)

    return ValueType("number", parse, {"type": "integer", "minimum": least, "maximum": most})


def one_of(*words: str) -> ValueType:
    def parse(value: Any) -> str:
        if (text := _text(value)) not in words:
            raise Invalid(f'must be {" or ".join(words)}, not "{text}"; {suggestion(text, list(words))}'.rstrip("; "))
        return text

    return ValueType(" or ".join(f"`{word}`" for word in words), parse, {"enum": list(words)})


def list_of(item: ValueType) -> ValueType:
    """One item needs no brackets."""

    def parse(value: Any) -> tuple[Any, ...]:
        if not isinstance(value, (list, tuple)):
            return (item.convert(value),)
        return tuple(_each(item, dict(enumerate(value))).values())

    return ValueType(f"list of {item.label}", parse, {"anyOf": [item.schema, {"type": "array", "items": item.schema}]})


def mapping_of(item: ValueType, key: ValueType | None = None) -> ValueType:
    def parse(value: Any) -> dict[str, Any]:
        if is_null(value):
            return {}
        if not isinstance(value, dict):
            raise Invalid("must be a mapping, such as {NAME: value}")
        if key:
            _each(key, {name: str(name) for name in value})
        return {str(name): converted for name, converted in _each(item, value).items()}

    names = {"propertyNames": {"pattern": key.schema["pattern"]}} if key else {}
    return ValueType("mapping", parse, {"type": ["object", "null"], "additionalProperties": item.schema, **names})


def url(*schemes: str) -> ValueType:
    label = " or ".join(f"{scheme}://" for scheme in schemes)

    def parse(value: Any) -> str:
        text = _line(value)
        if not text.startswith(tuple(f"{scheme}://" for scheme in schemes)):
            raise Invalid(f"must start with {label}")
        if text.startswith("s3://"):
            if not re.match(r"s3://([A-Za-z0-9._-]{1,255}(/|$)|arn:[^/]*:accesspoint[/:])", text):
                raise Invalid("needs a bucket's name after s3://")
        elif not urlsplit(text).hostname or urlsplit(text).port == 0:
            raise Invalid("needs a host after ://")
        return text

    return ValueType(f"{label} URL", parse, {"type": "string", "pattern": f"^({'|'.join(schemes)})://"})


def _duration(value: Any) -> float:
    if not (seconds := parse_duration(_text(value))):
        raise Invalid("must be more than zero")
    return seconds


def _command(value: Any) -> str | tuple[str, ...]:
    if isinstance(value, dict):
        raise Invalid('must be text or a list. A command that holds ": " needs quotes, or a block after "run: |"')
    if not isinstance(value, list):
        if not (script := _argument(value)).strip():
            raise Invalid("must not be empty")
        return script
    argv = tuple(_each(ARGUMENT, dict(enumerate(value))).values())
    if not argv or not argv[0] or argv[0].startswith(("-", "!")):
        raise Invalid("as a list must start with a program. A shell test such as [ -f x ] needs quotes around it")
    return argv


_SCALAR = {"type": ["string", "number", "boolean"]}
TEXT = ValueType("text", _text, _SCALAR)
LINE = ValueType("text", _line, _SCALAR)
ARGUMENT = ValueType("text", _argument, _SCALAR)
PATH = ValueType("path", _path, {"type": "string", "pattern": "^/"})
BOOLEAN = ValueType("boolean", _boolean, {"type": "boolean"})
MODE = ValueType("quoted octal", _mode, {"type": "string", "pattern": "^0?[0-7]{3,4}$"})
_DURATION = r"^([0-9.]+[dhmsDHMS]?|[Pp][Tt]?[0-9.]+[dhmsDHMS][Tt]?)([0-9.]+[hmsHMS])*$"
DURATION = ValueType("duration", _duration, {"type": ["string", "number"], "pattern": _DURATION, "minimum": 0})
PAUSE = ValueType("duration", lambda value: parse_duration(_text(value)), DURATION.schema)
DATA = ValueType("any", _data, {})
COMMAND = ValueType("script or list", _command, {"anyOf": [_SCALAR, {"type": "array", "items": _SCALAR}]}, shell=True)
IDENTIFIER = matching("name", "[A-Za-z_][A-Za-z0-9_]*", "letters, digits and _, with no digit first")
_ACCOUNT = r"[A-Za-z0-9_][A-Za-z0-9_.@$-]*"
ACCOUNT = matching("name", _ACCOUNT, "a name such as app")
OWNER = matching("user or user:group", f"{_ACCOUNT}|({_ACCOUNT})?:{_ACCOUNT}", "app, app:app or :app")
ENVIRONMENT = mapping_of(ARGUMENT, IDENTIFIER)
