"""Finds each lookup in a template, in every branch, with just enough of its surroundings to work out its name.

Those surroundings are a tuple of frames, outermost first. A frame is one of three things:
a condition that holds there (an Expr), an earlier statement that assigns names, or a block that it is inside.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

from jinja2 import nodes

from agent.config.expressions import FIELDS, LOOKUPS, references

Frames = tuple[Any, ...]


class Lookup(NamedTuple):
    function: str
    name: nodes.Expr | None  # This is None where only running the template would show the name.
    frames: Frames
    line: int


class Assignment(NamedTuple):
    """The right side of a `{% set name = value %}`, with the frames around that statement."""

    value: nodes.Expr
    frames: Frames


class _EnclosingBlock(NamedTuple):
    """The frame of a `for`, `with`, `macro` or `call`. The statement's body has been emptied."""

    statement: Any


def lookups_in(node: nodes.Node, frames: Frames = ()) -> Iterator[Lookup]:
    callee = node.node if isinstance(node, nodes.Call) else node
    if isinstance(callee, nodes.Name) and callee.name in LOOKUPS:
        is_shadowed = any(callee.name in _names_bound(frame) for frame in frames)
        if callee.ctx == "load" and not is_shadowed:
            yield Lookup(callee.name, _name_argument(node, frames), frames, node.lineno)
        for argument in node.iter_child_nodes(exclude=("node",)):
            yield from lookups_in(argument, frames)
        return

    for field, value in node.iter_fields():
        children = value if isinstance(value, list) else [value]
        yield from _lookups_in_siblings(children, frames + _frames_of_field(node, field))


def facts_in(tree: nodes.Node) -> Iterator[str]:
    """Yield each `instance.x`, `host.x` and `termination.x`."""
    for namespace, fields in FIELDS.items():
        for field in references(tree, namespace):
            if field in fields:
                yield f"{namespace}.{field}"


def printing_template(expression: nodes.Expr, frames: Frames, *, with_conditions: bool = False) -> nodes.Template:
    """Return a template that prints each value that the expression takes, as a line of JSON."""
    as_json = nodes.Filter(expression, "tojson", [], [], None, None)
    body: list[Any] = [nodes.Output([as_json, nodes.TemplateData("\n")])]

    for frame in reversed(_frames_needed_by(expression, frames, with_conditions=with_conditions)):
        if isinstance(frame, nodes.Expr):
            body = [nodes.If(frame, body, [], [])]
        elif isinstance(frame, _EnclosingBlock):
            body = [_copy_with(frame.statement, {"body": body, "else_": []})]
        else:
            body = [frame, *body]

    template = nodes.Template(body)
    template.set_lineno(1)
    return template


def last_assignment(name: str, frames: Frames) -> Assignment | None:
    """Return what the name was last set to, if a plain `set` is what last bound it."""
    for index in reversed(range(len(frames))):
        frame: Any = frames[index]
        if name not in _names_bound(frame):
            continue
        if isinstance(frame, nodes.Assign) and isinstance(frame.target, nodes.Name):
            return Assignment(cast(nodes.Expr, frame.node), frames[:index])
        return None
    return None


def _names_bound(frame: Any) -> set[str]:
    """Return the names to which the frame gives a value."""
    if isinstance(frame, nodes.Expr):
        return set()
    if isinstance(frame, nodes.Macro):
        return {frame.name}

    if isinstance(frame, _EnclosingBlock):
        names = _names_in(frame.statement, "store", "param")
        if isinstance(frame.statement, nodes.For):
            names.add("loop")
        return names

    if isinstance(frame, (nodes.Assign, nodes.AssignBlock)):
        names = _names_in(frame.target, "store")
        if isinstance(frame.target, nodes.NSRef):
            names.add(frame.target.name)
        return names

    names = set()
    for child in frame.iter_child_nodes():
        names.update(_names_bound(child))
    return names


def _lookups_in_siblings(children: Sequence[Any], frames: Frames) -> Iterator[Lookup]:
    """What one statement assigns is a frame for those after it."""
    for child in children:
        if not isinstance(child, nodes.Node):
            continue
        yield from lookups_in(child, frames)
        assignments = _only_assignments(child)
        if assignments is not None:
            frames = (*frames, assignments)


def _frames_needed_by(expression: nodes.Expr, frames: Frames, *, with_conditions: bool) -> list[Any]:
    """Return the frames that bind a name which the expression uses, directly or through another frame."""
    needed_names = _names_in(expression, "load")
    needed_frames = []
    for frame in reversed(frames):
        is_wanted_condition = with_conditions and isinstance(frame, nodes.Expr)
        binds_needed_name = not needed_names.isdisjoint(_names_bound(frame))
        if is_wanted_condition or binds_needed_name:
            needed_frames.append(frame)
            node = frame.statement if isinstance(frame, _EnclosingBlock) else frame
            needed_names.update(_names_in(node, "load"))

    needed_frames.reverse()
    return needed_frames


def _name_argument(call: nodes.Node, frames: Frames) -> nodes.Expr | None:
    """Return the argument that names what is looked up, unless it depends on how a macro is called."""
    argument = _first_argument(call)
    if argument is None:
        return None

    for frame in _frames_needed_by(argument, frames, with_conditions=False):
        if isinstance(frame, _EnclosingBlock) and isinstance(frame.statement, (nodes.Macro, nodes.CallBlock)):
            return None
    return argument


def _first_argument(call: nodes.Node) -> nodes.Expr | None:
    if not isinstance(call, nodes.Call):
        return None
    if call.args:
        return call.args[0]

    keywords = {keyword.key: keyword.value for keyword in call.kwargs}
    for key in ("name", "path", "key"):
        if key in keywords:
            return keywords[key]
    return None


def _frames_of_field(node: Any, field: str) -> Frames:
    """Return the frames that hold within that field of the node, such as the condition of an `if` in its body."""
    if isinstance(node, (nodes.If, nodes.CondExpr)) and field != "test":
        if field in ("body", "expr1"):
            return (node.test,)
        return (nodes.Not(node.test),)

    if isinstance(node, nodes.And) and field == "right":
        return (node.left,)
    if isinstance(node, nodes.Or) and field == "right":
        return (nodes.Not(node.left),)

    if isinstance(node, (nodes.For, nodes.With, nodes.Macro, nodes.CallBlock)) and field in ("body", "test"):
        block = _EnclosingBlock(_copy_with(node, {"body": [], "else_": [], "test": None}))
        if isinstance(node, nodes.For) and node.test and field == "body":
            return (block, node.test)
        return (block,)

    return ()


def _only_assignments(statement: nodes.Node) -> nodes.Node | None:
    """Return the statement with nothing left but what it assigns, or None if it assigns nothing."""
    if isinstance(statement, (nodes.Assign, nodes.AssignBlock, nodes.Macro)):
        return statement
    if not isinstance(statement, (nodes.If, nodes.For)):
        return None

    fields = {
        "body": _assignments_among(statement.body),
        "else_": _assignments_among(statement.else_),
    }
    if isinstance(statement, nodes.If):
        fields["elif_"] = [_copy_with(branch, {"body": _assignments_among(branch.body)}) for branch in statement.elif_]

    stripped: nodes.Node = _copy_with(statement, fields)
    return stripped if _names_bound(stripped) else None


def _assignments_among(statements: Sequence[nodes.Node]) -> list[nodes.Node]:
    stripped = [_only_assignments(statement) for statement in statements]
    return [statement for statement in stripped if statement is not None]


def _copy_with(node: Any, fields: Mapping[str, Any]) -> Any:
    """Return a copy with these fields replaced. A field that this kind of node lacks is skipped."""
    changed = copy.copy(node)
    for field, value in fields.items():
        if field in node.fields:
            setattr(changed, field, value)
    return changed


def _names_in(node: nodes.Node, *contexts: str) -> set[str]:
    """A name's context is Jinja's word for how it is used: "load", "store" or "param"."""
    candidates = [node, *node.find_all(nodes.Name)]
    return {name.name for name in candidates if isinstance(name, nodes.Name) and name.ctx in contexts}
