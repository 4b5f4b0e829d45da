"""Jinja, sandboxed: checking an expression offline, and working one out."""

from __future__ import annotations

import base64
import functools
import json
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Callable

import jinja2
from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from agent.aws.instance import INSTANCE_FACTS
from agent.errors import AgentError, suggestion
from agent.host.facts import HOST_FACTS
from agent.steps.options import as_text
from agent.terminal import shorten

LOOKUPS = ("imds", "tag", "ssm", "secret")
FIELDS = {"instance": tuple(INSTANCE_FACTS), "host": HOST_FACTS, "termination": ("cause", "seconds_left")}
NAMES = (*FIELDS, "vars", *LOOKUPS)
# Each printed value passes through the function of this name, which is how a secret is followed into text.
WATCHER = "_printed"
# And each use of a name that the text binds itself, as with `set` or `for`, passes through this one.
LOCAL_WATCHER = "_recalled"
_RAW_HINT = "for literal braces, add raw: true to the step, or write {{ '{{' }}"


def _boolean(value: object) -> bool:
    word = as_text(plain(value)).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0", ""):
        raise ValueError("the bool filter takes true, yes, on, 1, false, no, off, 0 or nothing")
    return word in ("true", "yes", "on", "1")


class NotJson(AgentError):
    def __init__(self, text: str, why: str) -> None:
        super().__init__("expression_failed", why)
        self.text = text


def _from_json(value: object) -> object:
    if not isinstance(text := plain(value), str):
        raise NotJson(as_text(text), "is not text, so it needs no from_json")
    try:
        return json.loads(text)
    except ValueError as error:
        raise NotJson(text, f"is not JSON: {error}" if text.strip() else "is empty") from None


@jinja2.pass_context
def _finalize(context: jinja2.runtime.Context, value: object) -> str:
    return as_text(context[WATCHER](plain(value)))


@jinja2.pass_context
def _recalled(context: jinja2.runtime.Context, value: object) -> object:
    return context[LOCAL_WATCHER](value)


class _WatchLocals(NodeTransformer):
    def __init__(self, tree: nodes.Template) -> None:
        self._locals = {name.name for name in tree.find_all(nodes.Name) if name.ctx != "load"}

    def visit_Name(self, name: nodes.Name) -> nodes.Expr:
        if name.ctx != "load" or name.name not in self._locals:
            return name
        return nodes.Filter(name, LOCAL_WATCHER, [], [], None, None, lineno=name.lineno)


@functools.cache
def _environment(comments: bool = False, newline: Any = "\n") -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        newline_sequence=newline,
        # In a config's values {# is far more often shell, as in ${#list[@]}, than a comment.
        comment_start_string="{#" if comments else "\0{#",
        finalize=_finalize,
        optimized=False,
    )
    environment.filters.update(
        bool=_boolean,
        from_json=_from_json,
        tojson=lambda value, indent=None: json.dumps(plain(value), indent=indent, ensure_ascii=False),
        quote=lambda value: shlex.quote(as_text(plain(value))),
        b64encode=lambda text: base64.b64encode(plain(text).encode("utf-8", "surrogateescape")).decode(),
        b64decode=lambda text: base64.b64decode(plain(text)).decode("utf-8", "surrogateescape"),
    )
    environment.filters[LOCAL_WATCHER] = _recalled
    return environment


def plain(value: Any) -> Any:
    """An expression's result as data. Anything undefined in it is an error."""
    if isinstance(value, jinja2.Undefined):
        value._fail_with_undefined_error()
    if value is None or isinstance(value, (bool, int, float)):
        return value
    if isinstance(value, str):
        return str.__str__(value)  # not a subclass, which would be expanded or typed again
    if isinstance(value, dict):
        return {as_text(key): plain(item) for key, item in value.items()}
    if getattr(value, "__iter__", None):
        return [plain(item) for item in value]
    raise ValueError("this is not a value: name one of its fields, as in instance.id, or call it, as in tag('Name')")


@functools.lru_cache(maxsize=4096)
def parse(text: str, template: bool = False) -> nodes.Template:
    return _environment(template).parse(text)


def tokens(text: str) -> list[tuple[str, Any]]:
    """What the text says, whatever its spacing and its quotes."""
    lexer = _environment(False, "\r\n" if "\r\n" in text else "\n").lexer
    return [(kind, "" if kind.endswith(("_begin", "_end")) else value) for _, kind, value in lexer.tokenize(text)]


def mentions(text: str | nodes.Template, name: str) -> bool:
    return name in text if isinstance(text, str) else any(node.name == name for node in text.find_all(nodes.Name))


def references(tree: nodes.Node, namespace: str) -> Iterator[str]:
    """The x of each `namespace.x` and `namespace['x']`."""
    for node in tree.find_all((nodes.Getattr, nodes.Getitem)):
        owner: Any = getattr(node, "node", None)
        if isinstance(owner, nodes.Name) and owner.name == namespace:
            if isinstance(node, nodes.Getattr):
                yield node.attr
            elif isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Const):
                yield str(node.arg.value)


def written_arguments(tree: nodes.Node, function: str) -> Iterator[str]:
    """The x of each `function('x')`."""
    for call in tree.find_all(nodes.Call):
        if isinstance(call.node, nodes.Name) and call.node.name == function:
            yield from (str(first.value) for first in call.args[:1] if isinstance(first, nodes.Const))


def mistakes(text: str, extra_names: Sequence[str] = ()) -> Iterator[str]:
    """What is wrong with this text whatever the instance."""
    try:
        tree = parse(text)
    except (jinja2.TemplateSyntaxError, RecursionError) as error:
        yield f"bad expression: {getattr(error, 'message', 'it is nested too deeply')}; {_RAW_HINT}"
        return
    environment, names = _environment(), list(tree.find_all(nodes.Name))
    known = {*NAMES, *extra_names, *environment.globals, "loop", *(name.name for name in names if name.ctx != "load")}
    known.update(macro.name for macro in tree.find_all(nodes.Macro))
    for name in dict.fromkeys(name.name for name in names if name.name not in known):
        advice = "it needs `each` on the step" if name == "item" else suggestion(name, list(NAMES))
        advice = advice or f"a var is written vars.{name}; {_RAW_HINT}"
        yield f'"{name}" is not defined; {advice}'
    for namespace, fields in FIELDS.items():
        for field in (field for field in references(tree, namespace) if field not in fields):
            advice = suggestion(field, list(fields)) or f"there are: {', '.join(fields)}"
            yield f"there is no {namespace}.{field}; {advice}"
    for node in tree.find_all(nodes.Filter):
        if node.name not in environment.filters:
            yield f'there is no filter "{node.name}"; {suggestion(node.name, list(environment.filters))}'.rstrip("; ")


@functools.lru_cache(maxsize=4096)
def _compiled(text: str | nodes.Template, template: bool) -> Callable[[Mapping[str, Any]], Any]:
    if not isinstance(text, str):
        return _environment().from_string(text.set_environment(_environment())).render  # type: ignore[arg-type]
    if not template and (whole := re.fullmatch(r"\{\{-?(.*?)-?\}\}", text, re.S)):
        body: Any = parse(text).body
        if len(body) == 1 and len(getattr(body[0], "nodes", ())) == 1:
            expression = _environment().compile_expression(whole[1], undefined_to_none=False)
            return lambda names: names[WATCHER](plain(expression(names)))
    environment = _environment(template, "\r\n" if "\r\n" in text else "\n")
    tree = environment.parse(text)
    return environment.from_string(_WatchLocals(tree).visit(tree).set_environment(environment)).render


def evaluate(text: str | nodes.Template, names: Mapping[str, Any], template: str = "") -> Any:
    """Text that is one whole expression keeps its type. `template` is the name of a fetched file."""
    try:
        return _compiled(text, bool(template))(names)
    except AgentError:
        raise
    except MemoryError as error:
        message = f"{template or shorten(str(text), 60)} ran out of memory"
        raise AgentError("expression_failed", message, "look for a huge range, repetition or power in it") from error
    except Exception as error:  # an expression can raise whatever Python can
        line = getattr(error, "lineno", None) if isinstance(error, jinja2.TemplateSyntaxError) else None
        where = ":".join(str(part) for part in (template, template and line) if part)
        message = f"{where}: {error}" if where else str(error)
        raise AgentError("expression_failed", message, "mend the expression, or give it a default") from error
