"""Makes the config's JSON Schema from the same declarations that `validate` reads."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from agent.config.settings import STEPS, Controls, Settings
from agent.steps.kinds import KINDS, action_of
from agent.steps.options import Option, options_of

Schema = dict[str, Any]

# To the agent every scalar is text until its option reads it, so quotes do not matter. To an editor they do.
_QUOTED_FORMS = {
    "boolean": "^([Tt]rue|TRUE|[Ff]alse|FALSE|[Yy]es|YES|[Nn]o|NO|[Oo]n|ON|[Oo]ff|OFF)$",
    "integer": "^[0-9]+$",
}


def json_schema() -> Schema:
    """The schema is of draft 7, which editors know best."""
    definitions: dict[str, Schema] = {
        "expression": {"type": "string", "pattern": r"\{[{%]", "description": "An expression, in {{ }}."},
        "step": _step_schema(),
    }
    for key, option in options_of(Controls).items():
        definitions[f"step.{key}"] = _option_schema(option)
    for kind in KINDS:
        definitions[kind] = _kind_schema(kind)

    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "bootstrap-agent config",
        **_block_schema(Settings),
        "minProperties": 1,
        "patternProperties": {"^x-": {}},
        "definitions": definitions,
    }


def summary_of(block: type) -> str:
    """Return the dataclass's docstring on one line."""
    text = inspect.cleandoc(block.__doc__ or "")
    # Python gives a dataclass that has no docstring its signature for one.
    if text.startswith(f"{block.__name__}("):
        return ""
    return " ".join(text.split())


def _reference(definition: str) -> Schema:
    return {"$ref": f"#/definitions/{definition}"}


def _step_schema() -> Schema:
    return {
        "type": "object",
        "anyOf": [{"required": [kind]} for kind in KINDS],
        # An editor offers these before the step has a kind.
        "properties": {kind: {"description": summary_of(action_of(kind))} for kind in KINDS},
        "allOf": [{"if": {"required": [kind]}, "then": _reference(kind)} for kind in KINDS],
    }


def _kind_schema(kind: str) -> Schema:
    schema = _block_schema(action_of(kind))
    for key in options_of(Controls):
        schema["properties"][key] = _reference(f"step.{key}")
    return schema


def _block_schema(block: type) -> Schema:
    options = options_of(block)
    schema: Schema = {}

    summary = summary_of(block)
    if summary:
        schema["description"] = summary

    schema["type"] = "object"
    schema["properties"] = {key: _option_schema(option) for key, option in options.items()}

    required = [key for key, option in options.items() if option.required]
    if required:
        schema["required"] = required

    schema["additionalProperties"] = False
    return schema


def _option_schema(option: Option) -> Schema:
    return {**_value_schema(option), "description": option.help}


def _value_schema(option: Option) -> Schema:
    declared = option.type.schema
    if option.type is STEPS:
        return {"type": "array", "items": _reference("step")}

    if not option.type.block:
        is_fixed = option.literal or option.names_steps
        return _with_other_spellings(declared, allows_expression=not is_fixed)

    # A block may have a short form beside its mapping.
    mapping = _block_schema(option.type.block)
    if "boolean" in declared["type"]:
        switch = _with_other_spellings({"type": "boolean"}, allows_expression=False)
        return {"anyOf": [mapping, switch]}
    if "string" in declared["type"]:
        text = _with_other_spellings({"type": "string", "pattern": declared["pattern"]}, allows_expression=True)
        return {"anyOf": [mapping, text]}
    return mapping


def _with_other_spellings(declared: Mapping[str, Any], *, allows_expression: bool) -> Schema:
    """Widen the schema, at every depth, to the quoted forms and the expressions that the agent also takes."""
    schema = dict(declared)
    if "anyOf" in schema:
        choices = [_with_other_spellings(choice, allows_expression=allows_expression) for choice in schema["anyOf"]]
        return {"anyOf": choices}

    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            schema[key] = _with_other_spellings(schema[key], allows_expression=allows_expression)

    other_spellings: list[Schema] = []
    json_type = schema.get("type")
    if isinstance(json_type, str) and json_type in _QUOTED_FORMS:
        other_spellings.append({"type": "string", "pattern": _QUOTED_FORMS[json_type]})
    if allows_expression and not _takes_any_text(schema):
        other_spellings.append(_reference("expression"))

    if not other_spellings:
        return schema
    return {"anyOf": [schema, *other_spellings]}


def _takes_any_text(schema: Schema) -> bool:
    if not schema:
        return True
    return "string" in schema.get("type", ()) and "pattern" not in schema
