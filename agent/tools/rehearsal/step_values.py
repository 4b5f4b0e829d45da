"""Writes a step's values, with their expressions worked out, in a form that is much like YAML."""

from __future__ import annotations

from typing import Any

from agent.config.plan import Step
from agent.config.scope import Evaluation
from agent.host.process import Sink
from agent.steps.options import as_text


def show_values(step: Step, evaluation: Evaluation, output: Sink) -> None:
    values, _ = evaluation.expand(dict(step.options))
    for key, value in values.items():
        if value is not None:
            output(f"{_as_block(key, value)}\n".encode("utf-8", "backslashreplace"))


def _as_block(key: str, value: Any) -> str:
    """Text is never quoted, so that a secret in it keeps the form in which it is masked."""
    if isinstance(value, dict):
        text = "".join(f"{_as_block(name, item)}\n" for name, item in value.items())
    else:
        text = _as_line(value)

    if "\n" not in text:
        return f"{key}: {text}"
    block = f"{key}:\n{text}".rstrip("\n")
    return block.replace("\n", "\n  ")


def _as_line(value: Any) -> str:
    if isinstance(value, dict):
        pairs = [f"{key}: {_as_line(item)}" for key, item in value.items()]
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list):
        items = [_as_line(item) for item in value]
        return "[" + ", ".join(items) + "]"
    if value is None or isinstance(value, (str, int, float)):
        return as_text(value)
    # An Init block's steps also hold objects, such as a download's credential.
    return "(not shown)"
