"""Merges into a JSON object. What is not named keeps its spelling: through json, 1e999 would become Infinity."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Union

_TOKEN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|[{}\[\]]|[^\s,:{}\[\]"]+')


class _Object(NamedTuple):
    pairs: list[tuple[str, _Node]]  # A key may come twice, as "//" does where it stands for a comment.


_Node = Union[str, list["_Node"], _Object]  # A scalar or a key is its text, as it was written.


class NotAnObject(ValueError):
    pass


def with_merged(text: str, new: Mapping[str, Any]) -> str:
    """Return the merged text, indented by two, or the same text if it holds all of `new` already.

    Raises ValueError and RecursionError.
    """
    body = text.removeprefix("\ufeff")
    is_empty = not body.strip()
    old = _Object([]) if is_empty else _parse(body)
    if not isinstance(old, _Object):
        raise NotAnObject

    merged = _merged(old, new)
    if merged == old and not is_empty:
        return text
    return _written(merged, "\n") + "\n"


def _parse(text: str) -> _Node:
    # This checks the syntax, so the tokens below are known to be in order.
    json.loads(text, parse_int=str)
    tokens = iter(_TOKEN.findall(text))
    return _node(next(tokens), tokens)


def _node(first: str, tokens: Iterator[str]) -> _Node:
    if first == "{":
        pairs = []
        while (key := next(tokens)) != "}":
            pairs.append((key, _node(next(tokens), tokens)))
        return _Object(pairs)
    if first == "[":
        items = []
        while (token := next(tokens)) != "]":
            items.append(_node(token, tokens))
        return items
    return first


def _merged(old: _Node, new: Any) -> _Node:
    if not (isinstance(old, _Object) and isinstance(new, Mapping)):
        # The two are compared as JSON, since to Python 1 and true are equal.
        old_value = json.loads(_written(old, ""))
        is_same = json.dumps(old_value) == json.dumps(new)
        return old if is_same else _node_of(new)

    pairs = []
    old_names = set()
    for key, value in old.pairs:
        name = json.loads(key)
        old_names.add(name)
        if name in new:
            value = _merged(value, new[name])
        pairs.append((key, value))

    for name in new:
        if name not in old_names:
            key = json.dumps(name, ensure_ascii=False)
            pairs.append((key, _node_of(new[name])))
    return _Object(pairs)


def _node_of(value: Any) -> _Node:
    return _parse(json.dumps(value, ensure_ascii=False))


def _written(node: _Node, margin: str) -> str:
    """`margin` is what starts a line at this depth: the line break and the indent."""
    if isinstance(node, str):
        return node

    inner_margin = margin + "  "
    if isinstance(node, _Object):
        opening = "{"
        closing = "}"
        items = [f"{key}: {_written(value, inner_margin)}" for key, value in node.pairs]
    else:
        opening = "["
        closing = "]"
        items = [_written(item, inner_margin) for item in node]

    if not items:
        return opening + closing
    body = ",".join(inner_margin + item for item in items)
    return opening + body + margin + closing
