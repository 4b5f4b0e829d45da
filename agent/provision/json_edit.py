"""Merges into a JSON object. What is not named keeps its spelling: through json, 1e999 would become Infinity."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Union

_TOKEN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|[{}\[\]]|[^\s,:{}\[\]"]+')


class _Object(NamedTuple):
    pairs: list[tuple[str, _Node]]  # a key may come twice, as "//" does where it stands for a comment


_Node = Union[str, list["_Node"], _Object]  # a scalar, and a key, is its text as it was written


class NotAnObject(ValueError):
    pass


def with_merged(text: str, new: Mapping[str, Any]) -> str:
    """The same text if it holds all that already; else indented by two. Raises ValueError and RecursionError."""
    body = text.removeprefix("\ufeff")
    old = _parse(body) if body.strip() else _Object([])
    if not isinstance(old, _Object):
        raise NotAnObject
    both = _merged(old, new)
    return text if both == old and body.strip() else _written(both, "\n") + "\n"


def _parse(text: str) -> _Node:
    json.loads(text, parse_int=str)  # so the tokens below are known to be in order
    tokens = (found[0] for found in _TOKEN.finditer(text))
    return _node(next(tokens), tokens)


def _node(first: str, tokens: Iterator[str]) -> _Node:
    if first == "{":
        return _Object([(key, _node(next(tokens), tokens)) for key in iter(tokens.__next__, "}")])
    if first == "[":
        return [_node(token, tokens) for token in iter(tokens.__next__, "]")]
    return first


def _merged(old: _Node, new: Any) -> _Node:
    if not (isinstance(old, _Object) and isinstance(new, Mapping)):
        # Compared as JSON, since to Python 1 and true are equal.
        same = json.dumps(json.loads(_written(old, ""))) == json.dumps(new)
        return old if same else _node_of(new)
    names = [json.loads(key) for key, _ in old.pairs]
    kept = [(key, _merged(value, new[name]) if name in new else value) for name, (key, value) in zip(names, old.pairs)]
    added = [(json.dumps(name, ensure_ascii=False), _node_of(new[name])) for name in new if name not in names]
    return _Object(kept + added)


def _node_of(value: Any) -> _Node:
    return _parse(json.dumps(value, ensure_ascii=False))


def _written(node: _Node, margin: str) -> str:
    if isinstance(node, str):
        return node
    inner = margin + "  "
    if isinstance(node, _Object):
        brackets, items = "{}", [f"{key}: {_written(value, inner)}" for key, value in node.pairs]
    else:
        brackets, items = "[]", [_written(item, inner) for item in node]
    return f"{brackets[0]}{inner}{f',{inner}'.join(items)}{margin}{brackets[1]}" if items else brackets
