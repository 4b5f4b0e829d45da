"""Parses, checks and evaluates expressions, in Jinja's sandbox."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Callable, Literal

import jinja2
from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from agent.aws.instance import INSTANCE_FACTS
from agent.config.filters import FILTERS, PATTERN_TESTS, as_data
from agent.errors import AgentError, suggestion
from agent.host.facts import HOST_FACTS
from agent.steps.options import as_text
from agent.terminal import shorten

LOOKUPS = ("imds", "tag", "ssm", "secret")
FIELDS = {
    "instance": tuple(INSTANCE_FACTS),
    "host": HOST_FACTS,
    "termination": ("cause", "seconds_left"),
    "failure": ("step", "code", "message"),
}
# These are defined in every expression. `item` and `failure` are so only in some steps.
NAMES = ("instance", "host", "termination", "vars", "exists", *LOOKUPS)

# The caller of `evaluate` gives a function under each of these two names, and so follows a secret into text.
# Each value that is printed passes through the first.
OUTPUT_HOOK = "_printed"
# Each use of a name that the text binds itself, as with `set` or `for`, passes through the second.
LOCAL_HOOK = "_recalled"

_RAW_HINT = "for literal braces, add raw: true to the step, or write {{ '{{' }}"
_WHERE_DEFINED = {"item": "it needs `each` on the step", "failure": "it needs `always: true` on the step"}
# These filters take the name of a test, as the argument with this index.
_TEST_ARGUMENTS = {"select": 0, "reject": 0, "selectattr": 1, "rejectattr": 1}
_CACHED_TEXTS = 4096
_LONGEST_QUOTE = 60

_Newline = Literal["\n", "\r\n"]
_Compiled = Callable[[Mapping[str, Any]], Any]


class Namespace:
    """Gives `name.field` its value when it is used. It has no public attribute, which could shadow a field."""

    def __init__(self, name: str, read: Callable[[str], Any], fields: Sequence[str] = ()) -> None:
        self._name = name
        self._read = read
        self._fields = list(fields)

    def __getitem__(self, field: str) -> Any:
        try:
            return self._read(field)
        except KeyError:
            message = f"{self._name}.{field} is not defined here"
            return jinja2.StrictUndefined(_with_suggestion(message, str(field), self._fields))

    def __contains__(self, field: str) -> bool:
        return field in self._fields

    # Without this, Python would iterate by calling __getitem__ with 0, 1, 2 and so on, for ever.
    __iter__ = None


class _UndefinedNamespace(jinja2.ChainableUndefined, jinja2.StrictUndefined):
    """Its fields are undefined too, so `is defined` and `default` work on either."""


NO_FAILURE = _UndefinedNamespace(
    "failure is defined only in an `always` step, after a failure: add `when: failure is defined`"
)


@functools.lru_cache(maxsize=_CACHED_TEXTS)
def parse(text: str, is_file: bool = False) -> nodes.Template:
    """`is_file` tells a fetched template from a value in a config."""
    return _environment(is_file).parse(text)


def tokens(text: str) -> list[tuple[str, Any]]:
    """Return what the text says, whatever its spacing and its quotes."""
    lexer = _environment(False, _newline_of(text)).lexer
    pairs = []
    for _, kind, value in lexer.tokenize(text):
        is_delimiter = kind.endswith(("_begin", "_end"))
        pairs.append((kind, "" if is_delimiter else value))
    return pairs


def mentions(source: str | nodes.Template, name: str) -> bool:
    if isinstance(source, str):
        return name in source
    return any(node.name == name for node in source.find_all(nodes.Name))


def uses_outer_name(text: str, name: str) -> bool:
    """Tell whether the text uses that name, and does not bind it itself."""
    tree = parse(text)
    return mentions(tree, name) and name not in _local_names(tree)


def references(tree: nodes.Node, namespace: str) -> Iterator[str]:
    """Yield the x of each `namespace.x` and `namespace['x']`."""
    for node in tree.find_all((nodes.Getattr, nodes.Getitem)):
        if isinstance(node, nodes.Getattr) and is_name(node.node, namespace):
            yield node.attr
        elif isinstance(node, nodes.Getitem) and is_name(node.node, namespace) and isinstance(node.arg, nodes.Const):
            yield str(node.arg.value)


def written_arguments(tree: nodes.Node, function: str) -> Iterator[str]:
    """Yield the x of each `function('x')`."""
    for call in tree.find_all(nodes.Call):
        if not is_name(call.node, function) or not call.args:
            continue
        argument = call.args[0]
        if isinstance(argument, nodes.Const):
            yield str(argument.value)


def is_name(node: nodes.Node, name: str) -> bool:
    return isinstance(node, nodes.Name) and node.name == name


def mistakes(text: str, extra_names: Sequence[str] = ()) -> Iterator[str]:
    """Yield what is wrong with this text on any instance."""
    try:
        tree = parse(text)
    except jinja2.TemplateSyntaxError as error:
        yield f"bad expression: {error.message}; {_RAW_HINT}"
        return
    except RecursionError:
        yield f"bad expression: it is nested too deeply; {_RAW_HINT}"
        return

    yield from _undefined_names(tree, extra_names)
    yield from _unknown_fields(tree)
    yield from _unknown_filters(tree)
    yield from _unknown_tests(tree)
    yield from _wrong_patterns(tree)
    yield from _wrong_paths(tree)


def evaluate(source: str | nodes.Template, names: Mapping[str, Any], file_name: str = "") -> Any:
    """Text that is one whole expression keeps its type, unless it is a fetched template, which has a `file_name`."""
    try:
        compiled = _compile(source, bool(file_name))
        return compiled(names)
    except AgentError:
        raise
    except MemoryError as error:
        subject = file_name or shorten(str(source), _LONGEST_QUOTE)
        hint = "look for a huge range, repetition or power in it"
        raise AgentError("expression_failed", f"{subject} ran out of memory", hint) from error
    except Exception as error:  # An expression can raise whatever Python can.
        hint = "mend the expression, or give it a default"
        raise AgentError("expression_failed", _describe_error(error, file_name), hint) from error


def _describe_error(error: Exception, file_name: str) -> str:
    if not file_name:
        return str(error)
    if isinstance(error, jinja2.TemplateSyntaxError) and error.lineno:
        return f"{file_name}:{error.lineno}: {error}"
    return f"{file_name}: {error}"


def _undefined_names(tree: nodes.Template, extra_names: Sequence[str]) -> Iterator[str]:
    defined = {*NAMES, *extra_names, *_environment().globals, "loop"}
    defined.update(_local_names(tree))
    defined.update(macro.name for macro in tree.find_all(nodes.Macro))

    for name in dict.fromkeys(node.name for node in tree.find_all(nodes.Name)):
        if name in defined:
            continue
        if name in _WHERE_DEFINED:
            advice = _WHERE_DEFINED[name]
        else:
            advice = suggestion(name, list(NAMES)) or f"a var is written vars.{name}; {_RAW_HINT}"
        yield f'"{name}" is not defined; {advice}'


def _unknown_fields(tree: nodes.Template) -> Iterator[str]:
    local_names = _local_names(tree)
    for namespace, fields in FIELDS.items():
        if namespace in local_names:
            continue
        for field in references(tree, namespace):
            if field not in fields:
                advice = suggestion(field, list(fields)) or f"there are: {', '.join(fields)}"
                yield f"there is no {namespace}.{field}; {advice}"


def _unknown_filters(tree: nodes.Template) -> Iterator[str]:
    filters = _environment().filters
    for node in tree.find_all(nodes.Filter):
        names = [node.name]
        if node.name == "map":
            names += _written_argument(node, 0)
        for name in names:
            if name not in filters:
                yield _with_suggestion(f'there is no filter "{name}"', name, list(filters))


def _unknown_tests(tree: nodes.Template) -> Iterator[str]:
    names = [node.name for node in tree.find_all(nodes.Test)]
    for node in tree.find_all(nodes.Filter):
        if node.name in _TEST_ARGUMENTS:
            names += _written_argument(node, _TEST_ARGUMENTS[node.name])

    tests = _environment().tests
    for name in names:
        if name not in tests:
            advice = suggestion(name, list(tests)) or "compare with ==, or use `is match('PATTERN')`"
            yield f'there is no test "{name}"; {advice}'


def _wrong_patterns(tree: nodes.Template) -> Iterator[str]:
    for node in tree.find_all(nodes.Test):
        if node.name not in PATTERN_TESTS:
            continue
        if len(node.args) != 1 or node.kwargs:
            yield f"{node.name} takes one regular expression, as in `is {node.name}('g[0-9]')`"
        for pattern in _written_argument(node, 0):
            try:
                re.compile(pattern)
            except re.error as error:
                yield f'{node.name}: "{pattern}" is not a regular expression: {error}'


def _wrong_paths(tree: nodes.Template) -> Iterator[str]:
    for node in tree.find_all(nodes.Call):
        if not is_name(node.node, "exists"):
            continue
        if len(node.args) != 1 or node.kwargs:
            yield "exists takes one path, as in `exists('/var/run/reboot-required')`"
        for path in _written_argument(node, 0):
            if not path.startswith("/"):
                yield f'exists: "{path}" is not an absolute path; begin it with /'


def _written_argument(node: nodes.Filter | nodes.Test | nodes.Call, index: int) -> list[str]:
    """Return that argument in a list, which is empty unless the argument is written out."""
    if index >= len(node.args):
        return []
    argument = node.args[index]
    return [str(argument.value)] if isinstance(argument, nodes.Const) else []


def _with_suggestion(message: str, word: str, choices: list[str]) -> str:
    advice = suggestion(word, choices)
    return f"{message}; {advice}" if advice else message


def _local_names(tree: nodes.Template) -> set[str]:
    """Return the names that the text binds itself."""
    return {node.name for node in tree.find_all(nodes.Name) if node.ctx != "load"}


@functools.lru_cache(maxsize=_CACHED_TEXTS)
def _compile(source: str | nodes.Template, is_file: bool) -> _Compiled:
    if not isinstance(source, str):
        return _compile_tree(source, _environment())

    whole_expression = None if is_file else _whole_expression(source)
    if whole_expression is not None:
        expression = _environment().compile_expression(whole_expression, undefined_to_none=False)
        return lambda names: names[OUTPUT_HOOK](as_data(expression(names)))

    environment = _environment(is_file, _newline_of(source))
    tree = environment.parse(source)
    return _compile_tree(_LocalHookInserter(tree).visit(tree), environment)


def _compile_tree(tree: nodes.Template, environment: jinja2.Environment) -> _Compiled:
    tree.set_environment(environment)
    return environment.from_string(tree).render


def _whole_expression(text: str) -> str | None:
    """Return what is between the braces, if the text is one expression and nothing else."""
    match = re.fullmatch(r"\{\{-?(.*?)-?\}\}", text, re.DOTALL)
    if not match:
        return None

    body = parse(text).body
    if len(body) == 1 and isinstance(body[0], nodes.Output) and len(body[0].nodes) == 1:
        return match[1]
    return None


def _newline_of(text: str) -> _Newline:
    return "\r\n" if "\r\n" in text else "\n"


@functools.cache
def _environment(is_file: bool = False, newline: _Newline = "\n") -> jinja2.Environment:
    # In a config's values {# is far more often shell, as in ${#list[@]}, than a comment. So only files have comments.
    comment_start = "{#" if is_file else "\0{#"
    environment = ImmutableSandboxedEnvironment(
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        newline_sequence=newline,
        comment_start_string=comment_start,
        finalize=_call_output_hook,
        optimized=False,
    )
    environment.filters.update(FILTERS)
    environment.tests.update(PATTERN_TESTS)
    environment.filters[LOCAL_HOOK] = _call_local_hook
    return environment


@jinja2.pass_context
def _call_output_hook(context: jinja2.runtime.Context, value: object) -> str:
    return as_text(context[OUTPUT_HOOK](as_data(value)))


@jinja2.pass_context
def _call_local_hook(context: jinja2.runtime.Context, value: object) -> object:
    return context[LOCAL_HOOK](value)


class _LocalHookInserter(NodeTransformer):
    """Rewrites each use of a name that the text binds itself, so that it passes through LOCAL_HOOK."""

    def __init__(self, tree: nodes.Template) -> None:
        self._local_names = _local_names(tree)

    def visit_Name(self, node: nodes.Name) -> nodes.Expr:
        if node.ctx != "load" or node.name not in self._local_names:
            return node
        return nodes.Filter(node, LOCAL_HOOK, [], [], None, None, lineno=node.lineno)
