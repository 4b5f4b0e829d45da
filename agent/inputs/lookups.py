"""Finds each lookup in a template, in every branch, with just enough of its surroundings to work out its name."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jinja2 import nodes

from agent.config.expressions import FIELDS, LOOKUPS, references

# What stands around or before an expression: a statement that gives names their values, or a condition.
Frames = tuple[Any, ...]


class Lookup(NamedTuple):
    function: str
    name: nodes.Expr | None  # None where only running the template would show it
    frames: Frames
    line: int


def lookups_in(tree: nodes.Node, frames: Frames = ()) -> Iterator[Lookup]:
    called = tree.node if isinstance(tree, nodes.Call) else tree
    if isinstance(called, nodes.Name) and called.name in LOOKUPS:
        if called.ctx == "load" and not any(called.name in names_bound(frame) for frame in frames):
            yield Lookup(called.name, _first_argument(tree, frames), frames, tree.lineno)
        for argument in tree.iter_child_nodes(exclude=("node",)):
            yield from lookups_in(argument, frames)
        return
    for field, value in tree.iter_fields():
        inner = frames + _entered(tree, field)
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, nodes.Node):
                yield from lookups_in(child, inner)
                if assignments := _assignments_of(child):
                    inner += (assignments,)


def facts_in(tree: nodes.Node) -> Iterator[str]:
    """Each `instance.x`, `host.x` and `termination.x`."""
    for namespace, fields in FIELDS.items():
        yield from (f"{namespace}.{field}" for field in references(tree, namespace) if field in fields)


def program(expression: nodes.Expr, frames: Frames, *, conditions: bool = False) -> nodes.Template:
    """A template that prints each value that the expression takes, as a line of JSON."""
    as_json = nodes.Filter(expression, "tojson", [], [], None, None)
    body: list[Any] = [nodes.Output([as_json, nodes.TemplateData("\n")])]
    for frame in reversed(_relevant(expression, frames, conditions)):
        if isinstance(frame, nodes.Expr):
            body = [nodes.If(frame, body, [], [])]
        elif isinstance(frame, _Inside):
            body = [_with_fields(frame.statement, body=body, else_=[])]
        else:
            body = [frame, *body]
    return nodes.Template(body).set_lineno(1)  # type: ignore[return-value]


class _Inside(NamedTuple):
    statement: Any  # with an empty body


def names_bound(frame: Any) -> set[str]:
    if isinstance(frame, nodes.Expr):
        return set()
    if isinstance(frame, _Inside):
        return _names(frame.statement, "store", "param") | (
            {"loop"} if isinstance(frame.statement, nodes.For) else set()
        )
    if isinstance(frame, nodes.Macro):
        return {frame.name}
    if isinstance(frame, (nodes.Assign, nodes.AssignBlock)):
        return _names(frame.target, "store") | ({frame.target.name} if isinstance(frame.target, nodes.NSRef) else set())
    return {name for child in frame.iter_child_nodes() for name in names_bound(child)}


def _relevant(expression: nodes.Expr, frames: Frames, conditions: bool) -> list[Any]:
    needed, kept = _names(expression, "load"), []
    for frame in reversed(frames):
        if (conditions and isinstance(frame, nodes.Expr)) or names_bound(frame) & needed:
            kept.append(frame)
            needed |= _names(frame.statement if isinstance(frame, _Inside) else frame, "load")
    return kept[::-1]


def _first_argument(call: nodes.Node, frames: Frames) -> nodes.Expr | None:
    if not isinstance(call, nodes.Call):
        return None
    named = {keyword.key: keyword.value for keyword in call.kwargs}
    first = next(iter([*call.args, *(named[key] for key in ("name", "path", "key") if key in named)]), None)
    around = [frame for frame in (_relevant(first, frames, False) if first else ()) if isinstance(frame, _Inside)]
    return None if any(isinstance(frame.statement, (nodes.Macro, nodes.CallBlock)) for frame in around) else first


def _entered(node: Any, field: str) -> Frames:
    """What holds in that part of a node."""
    if isinstance(node, (nodes.If, nodes.CondExpr)) and field != "test":
        return (node.test if field in ("body", "expr1") else nodes.Not(node.test),)
    if isinstance(node, (nodes.And, nodes.Or)) and field == "right":
        return (node.left if isinstance(node, nodes.And) else nodes.Not(node.left),)
    if isinstance(node, (nodes.For, nodes.With, nodes.Macro, nodes.CallBlock)) and field in ("body", "test"):
        inside = _Inside(_with_fields(node, body=[], else_=[], test=None))
        test = getattr(node, "test", None)
        return (inside, test) if test and field == "body" else (inside,)
    return ()


def _assignments_of(statement: nodes.Node) -> nodes.Node | None:
    """The statement with nothing left but what it assigns."""
    if isinstance(statement, (nodes.Assign, nodes.AssignBlock, nodes.Macro)):
        return statement
    if not isinstance(statement, (nodes.If, nodes.For)):
        return None

    def kept(part: Sequence[nodes.Node]) -> list[nodes.Node]:
        return [found for found in map(_assignments_of, part) if found]

    branches = [_with_fields(branch, body=kept(branch.body)) for branch in getattr(statement, "elif_", ())]
    bare = _with_fields(statement, body=kept(statement.body), else_=kept(statement.else_), elif_=branches)
    return bare if names_bound(bare) else None


def _with_fields(node: Any, **fields: Any) -> Any:
    changed = copy.copy(node)
    for field in set(fields) & set(node.fields):
        setattr(changed, field, fields[field])
    return changed


def _names(node: nodes.Node, *contexts: str) -> set[str]:
    every = [node, *node.find_all(nodes.Name)]
    return {name.name for name in every if isinstance(name, nodes.Name) and name.ctx in contexts}
