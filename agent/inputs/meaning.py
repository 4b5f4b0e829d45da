"""Digests of what a config means, which comments, layout, quoting, key order and anchors do not move.

An option that is left out equals one that is set to its default, so a release that adds an option moves nothing.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from agent.config.loader import Document
from agent.config.plan import Plan, Step
from agent.config.reader import Reader
from agent.config.settings import Controls, Settings
from agent.config.text import is_script
from agent.steps.options import Expression, options_of


def digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()


def plan_digest(plan: Plan) -> str:
    sections = {section: [*map(_step, steps)] for section, steps in plan.sections.items() if steps}
    return digest([_block(Settings, plan.settings), sections])


def document_digest(document: Document) -> str:
    """Coarser than the plan's: it only tells which file to blame once that has moved."""
    return digest(document.text if is_script(document.text) else Reader(document.text, document.name).read())


def _step(step: Step) -> dict[str, Any]:
    fixed = {
        "name": "" if step.has_default_name else step.family,
        "each": step.each is not None and [_value(step.each)],
        "item": step.item and [_value(step.item.value)],
        "when": step.when and _value(Expression("{{ " + step.when + " }}")),
        "always": step.always,
        "sensitive": step.sensitive,
        "needs": step.needs is not None and [sorted(set(step.needs))],
    }
    given = {key: value for key, value in fixed.items() if value}
    return {**given, **_block(Controls, step.controls), **_block(step.action, step.options)}


def _block(block: type, given: Mapping[str, Any]) -> dict[str, Any]:
    meant = {}
    for key, raw in given.items():
        option = options_of(block)[key]
        value = option.type.convert(raw)
        if option.type.block and isinstance(value, dict):
            value = _block(option.type.block, value) or option.default is not None or None
        if option.names_steps and not value:
            continue  # `restart_on: []` only forgoes a restart during the launch, so adding it replaces no fleet.
        if value != option.default and not (value == {} and option.default is None):
            meant[key] = _value(value)
    return meant


def _value(value: Any) -> Any:
    """Each container is marked with its sort, so that no data can pass for an expression."""
    if isinstance(value, Expression):
        from agent.config.expressions import tokens

        return ["expression", tokens(value)]
    if isinstance(value, dict):
        return {key: _value(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return ["list", *map(_value, value)]
    return value.pattern if isinstance(value, re.Pattern) else value
