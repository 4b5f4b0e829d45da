"""The config's JSON Schema, made from the same declarations that `validate` reads."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from agent.config.settings import STEPS, Controls, Settings
from agent.steps.kinds import KINDS, action_of
from agent.steps.options import Option, options_of

Schema = dict[str, Any]
_EXPRESSION = {"$ref": "#/definitions/expression"}
# To the agent every scalar is text until its option reads it, so quotes do not matter. To an editor they do.
_AS_TEXT = {
    "boolean": "^([Tt]rue|TRUE|[Ff]alse|FALSE|[Yy]es|YES|[Nn]o|NO|[Oo]n|ON|[Oo]ff|OFF)$",
    "integer": "^[0-9]+$",
}


def json_schema() -> Schema:
    """Draft 7, which editors know best."""
    controls = {key: _option(option) for key, option in options_of(Controls).items()}
    shared = {key: {"$ref": f"#/definitions/step.{key}"} for key in controls}
    kinds = {kind: _block(action_of(kind), shared) for kind in KINDS}
    step = {
        "type": "object",
        "anyOf": [{"required": [kind]} for kind in KINDS],
        # What an editor offers before the step has a kind.
        "properties": {kind: {"description": kinds[kind]["description"]} for kind in KINDS},
        "allOf": [{"if": {"required": [kind]}, "then": {"$ref": f"#/definitions/{kind}"}} for kind in KINDS],
    }
    expression = {"type": "string", "pattern": r"\{[{%]", "description": "An expression, in {{ }}."}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "bootstrap-agent config",
        **_block(Settings),
        "minProperties": 1,
        "patternProperties": {"^x-": {}},
        "definitions": {
            "expression": expression,
            "step": step,
            **{f"step.{key}": schema for key, schema in controls.items()},
            **kinds,
        },
    }


def summary_of(block: type) -> str:
    """A dataclass with no docstring is given its signature for one."""
    text = inspect.cleandoc(block.__doc__ or "")
    return "" if text.startswith(f"{block.__name__}(") else " ".join(text.split())


def _block(block: type, shared: Mapping[str, Schema] | None = None) -> Schema:
    options = options_of(block)
    required = [key for key, option in options.items() if option.required]
    return {
        **({"description": summary_of(block)} if summary_of(block) else {}),
        "type": "object",
        "properties": {**{key: _option(option) for key, option in options.items()}, **(shared or {})},
        **({"required": required} if required else {}),
        "additionalProperties": False,
    }


def _option(option: Option) -> Schema:
    if option.type is STEPS:
        schema: Schema = {"type": "array", "items": {"$ref": "#/definitions/step"}}
    elif option.type.block:
        schema = _block(option.type.block)
        if "boolean" in option.type.schema["type"]:
            schema = {"anyOf": [schema, _widened({"type": "boolean"}, False)]}
        elif "string" in option.type.schema["type"]:
            schema = {"anyOf": [schema, _widened({"type": "string", "pattern": option.type.schema["pattern"]}, True)]}
    else:
        schema = _widened(option.type.schema, not (option.literal or option.names_steps))
    return {**schema, "description": option.help}


def _widened(declared: Mapping[str, Any], expressions: bool) -> Schema:
    """With the other spellings that the agent takes, at every depth."""
    schema = dict(declared)
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            schema[key] = _widened(schema[key], expressions)
    if "anyOf" in schema:
        return {"anyOf": [_widened(choice, expressions) for choice in schema["anyOf"]]}
    others: list[Schema] = []
    if isinstance(kind := schema.get("type"), str) and kind in _AS_TEXT:
        others.append({"type": "string", "pattern": _AS_TEXT[kind]})
    takes_any_text = not schema or ("string" in schema.get("type", ()) and "pattern" not in schema)
    if expressions and not takes_any_text:
        others.append(_EXPRESSION)
    return {"anyOf": [schema, *others]} if others else schema
