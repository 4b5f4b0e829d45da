"""Checks a config or a script that stands inside userdata, as if it were a file of its own."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from agent.config.cautions import cautions
from agent.config.loader import Document, Loader
from agent.config.problems import ConfigError, Problem
from agent.config.text import decode
from agent.tools.preflight.places import Excerpt

# The tools that make userdata begin a placeholder in these ways. The config's own {{ }} is not one.
_PLACEHOLDER_STARTS = ("${", "%{", "<%")


def problems_of_source(name: str, source: Excerpt, given_vars: Collection[str] = ()) -> Iterator[Problem]:
    lines = source.text.split("\n")
    for problem in _problems(name, source.text, given_vars):
        _, line, column = problem.position
        text = "".join(lines[line - 1 : line])  # This is empty for a problem past the last line.
        has_placeholder = any(start in text for start in _PLACEHOLDER_STARTS)
        yield Problem(source.position(line, column), problem.message, problem.warning or has_placeholder)


def _problems(name: str, text: str, given_vars: Collection[str]) -> list[Problem]:
    # Its includes are on the instance, so none is read.
    loader = Loader(lambda *_: None, given_vars)
    try:
        plan = loader.load(Document(name, decode(text.encode("utf-8", "surrogateescape"), name)))
    except ConfigError as error:
        return loader.problems or error.problems
    return [*loader.problems, *cautions(plan)]
