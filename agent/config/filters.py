"""The filters and tests that the agent adds to Jinja's own."""

from __future__ import annotations

import base64
import json
import re
import shlex
from typing import Any, Callable

import jinja2

from agent.errors import AgentError
from agent.steps.options import as_text

_TRUE_WORDS = ("true", "yes", "on", "1")
_FALSE_WORDS = ("false", "no", "off", "0", "")


class NotJson(AgentError):
    """The message leaves out the text, which may be a secret. The caller decides how to name it."""

    def __init__(self, text: str, reason: str) -> None:
        super().__init__("expression_failed", reason)
        self.text = text


def as_data(value: Any) -> Any:
    """Return an expression's result as plain data. Anything undefined in it is an error."""
    if isinstance(value, jinja2.Undefined):
        value._fail_with_undefined_error()
    if value is None or isinstance(value, (bool, int, float)):
        return value
    if isinstance(value, str):
        # This gives an exact str. A subclass would be expanded or typed again.
        return str.__str__(value)
    if isinstance(value, dict):
        return {as_text(key): as_data(item) for key, item in value.items()}
    if getattr(value, "__iter__", None):
        return [as_data(item) for item in value]
    raise ValueError("this is not a value: name one of its fields, as in instance.id, or call it, as in tag('Name')")


def _bool(value: object) -> bool:
    word = as_text(as_data(value)).strip().lower()
    if word in _TRUE_WORDS:
        return True
    if word in _FALSE_WORDS:
        return False
    raise ValueError("the bool filter takes true, yes, on, 1, false, no, off, 0 or nothing")


def _from_json(value: object) -> object:
    text = as_data(value)
    if not isinstance(text, str):
        raise NotJson(as_text(text), "is not text, so it needs no from_json")
    if not text.strip():
        raise NotJson(text, "is empty")
    try:
        return json.loads(text)
    except ValueError as error:
        raise NotJson(text, f"is not JSON: {error}") from None


def _tojson(value: object, indent: int | None = None) -> str:
    return json.dumps(as_data(value), indent=indent, ensure_ascii=False)


def _quote(value: object) -> str:
    return shlex.quote(as_text(as_data(value)))


def _b64encode(text: object) -> str:
    data = as_data(text).encode("utf-8", "surrogateescape")
    return base64.b64encode(data).decode()


def _b64decode(text: object) -> str:
    data = base64.b64decode(as_data(text))
    return data.decode("utf-8", "surrogateescape")


def _match(value: object, pattern: object) -> bool:
    return re.match(as_text(as_data(pattern)), as_text(as_data(value))) is not None


def _search(value: object, pattern: object) -> bool:
    return re.search(as_text(as_data(pattern)), as_text(as_data(value))) is not None


PATTERN_TESTS: dict[str, Callable[..., bool]] = {"match": _match, "search": _search}
FILTERS: dict[str, Callable[..., Any]] = {
    "bool": _bool,
    "from_json": _from_json,
    "tojson": _tojson,
    "quote": _quote,
    "b64encode": _b64encode,
    "b64decode": _b64decode,
}
