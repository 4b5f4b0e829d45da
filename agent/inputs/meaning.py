"""Makes digests of what a config means, which comments, layout, quoting, key order and anchors do not move.

An option that is left out equals one that is set to its default, so a release that adds an option moves nothing.
Fingerprints are made from these digests. A change to the data that is hashed here would replace users' fleets.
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
from agent.steps.options import Expression, Option, options_of


def digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()


def plan_digest(plan: Plan) -> str:
    sections = {}
    for section, steps in plan.sections.items():
        if steps:
            sections[section] = [_canonical_step(step) for step in steps]
    return digest([_canonical_block(Settings, plan.settings), sections])


def document_digest(document: Document) -> str:
    """This is coarser than the plan's digest. It only tells which file to blame once that has moved."""
    if is_script(document.text):
        return digest(document.text)
    return digest(Reader(document.text, document.name).read())


def _canonical_step(step: Step) -> dict[str, Any]:
    canonical: dict[str, Any] = {}
    if step.family and not step.has_default_name:
        canonical["name"] = step.family
    if step.each is not None:
        canonical["each"] = [_canonical_value(step.each)]
    if step.item:
        canonical["item"] = [_canonical_value(step.item.value)]
    if step.when:
        canonical["when"] = _canonical_value(Expression("{{ " + step.when + " }}"))
    if step.always:
        canonical["always"] = step.always
    if step.sensitive:
        canonical["sensitive"] = step.sensitive
    if step.needs is not None:
        canonical["needs"] = [sorted(set(step.needs))]

    canonical.update(_canonical_block(Controls, step.controls))
    canonical.update(_canonical_block(step.action, step.options))
    return canonical


def _canonical_block(block: type, given: Mapping[str, Any]) -> dict[str, Any]:
    canonical = {}
    for key, raw in given.items():
        option = options_of(block)[key]
        value = option.type.convert(raw)
        if option.type.block and isinstance(value, dict):
            value = _canonical_block(option.type.block, value) or _meaning_of_empty_block(option)
        if not _is_same_as_left_out(option, value):
            canonical[key] = _canonical_value(value)
    return canonical


def _meaning_of_empty_block(option: Option) -> bool | None:
    """A mapping that holds only defaults still turns a switch on, as `codedeploy: {}` does."""
    return None if option.default is None else True


def _is_same_as_left_out(option: Option, value: Any) -> bool:
    # `restart_on: []` only forgoes a restart during the launch, so adding it replaces no fleet.
    if option.names_steps and not value:
        return True
    if value == {} and option.default is None:
        return True
    return bool(value == option.default)


def _canonical_value(value: Any) -> Any:
    """Each container is marked with its sort, so that no data can pass for an expression."""
    if isinstance(value, Expression):
        # Jinja is slow to load, so a config with no expression never loads it.
        from agent.config.expressions import tokens

        return ["expression", tokens(value)]
    if isinstance(value, dict):
        return {key: _canonical_value(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return ["list"] + [_canonical_value(item) for item in value]
    if isinstance(value, re.Pattern):
        return value.pattern
    return value
