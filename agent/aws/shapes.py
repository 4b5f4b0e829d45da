"""Walks a request or a reply beside its shape, which is what botocore's models call a type."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from typing import Any, Callable

from agent.errors import AgentError, suggestion

IsUnresolved = Callable[[object], bool]  # It is true of a value that is not known yet, such as an expression.

# The models of ECR, STS, SSM and others leave these fields unmarked. Most other tokens only page or deduplicate.
_UNMARKED_SECRET = re.compile(
    r"((authorization|session|access|refresh|auth|^id)token|(secret|secretaccess|private)key|activationcode|password)$",
    re.IGNORECASE,
)
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_TYPE_LABELS = {"structure": "a mapping", "map": "a mapping", "list": "a list", "string": "text", "blob": "text"}


def normalized(name: str) -> str:
    """Return what DescribeTags, describe_tags and describe-tags have in common."""
    return re.sub("[-_]", "", name).lower()


def match_name(given: str, names: Collection[str], problem: str) -> str:
    """Return the model's own spelling of a name. If it has none, raise an error that begins with `problem`."""
    if given in names:
        return given
    spellings = {normalized(name): str(name) for name in names}
    if normalized(given) in spellings:
        return spellings[normalized(given)]

    message = f'{problem} "{given}"'
    advice = suggestion(normalized(given), list(spellings))
    if advice:
        closest = advice.split('"')[1]
        message += f'; did you mean "{spellings[closest]}"?'
    raise AgentError("config_invalid", message)


def convert(value: Any, shape: Any, path: str, is_unresolved: IsUnresolved) -> Any:
    """Give a value the type of its shape. `path` is its place in the request, for an error to name."""
    if is_unresolved(value) or getattr(shape, "is_document_type", False):
        return value

    type_name = shape.type_name
    if type_name == "structure" and isinstance(value, dict):
        return _convert_structure(value, shape, path, is_unresolved)
    if type_name == "map" and isinstance(value, dict):
        return {key: convert(item, shape.value, f"{path}.{key}", is_unresolved) for key, item in value.items()}
    if type_name == "list" and isinstance(value, list):
        return [convert(item, shape.member, f"{path}[{index}]", is_unresolved) for index, item in enumerate(value)]

    try:
        return _convert_scalar(value, type_name)
    except (ValueError, KeyError):
        label = _TYPE_LABELS.get(type_name, f"of the type {type_name}")
        raise AgentError("config_invalid", f"{path} must be {label}") from None


def _convert_structure(value: dict[str, Any], shape: Any, path: str, is_unresolved: IsUnresolved) -> dict[str, Any]:
    subject = path or "this call"
    members = {}
    for key, item in value.items():
        name = match_name(key, shape.members, f"{subject} has no parameter")
        members[name] = item

    for name in shape.required_members:
        is_filled_in_later = shape.members[name].metadata.get("idempotencyToken")
        if name not in members and not is_filled_in_later:
            raise AgentError("config_invalid", f'{subject} needs "{name}"')

    converted = {}
    for name, item in members.items():
        member_path = f"{path}.{name}" if path else name
        converted[name] = convert(item, shape.members[name], member_path, is_unresolved)
    return converted


def _convert_scalar(value: Any, type_name: str) -> Any:
    """The shape decides the type, as a tag's value may look like a number, and a looked-up number is text."""
    is_scalar = value is not None and not isinstance(value, (dict, list))
    if not is_scalar or type_name in ("structure", "map", "list"):
        raise ValueError
    if type_name == "timestamp":
        return value

    text = str(value).lower() if isinstance(value, bool) else str(value)
    if type_name in ("integer", "long"):
        return int(text)
    if type_name in ("float", "double"):
        return float(text)
    if type_name == "boolean":
        return _BOOLEANS[text.lower()]
    return text


def sensitive_values(value: Any, shape: Any) -> Iterator[Any]:
    """Yield each part of a reply that is a secret."""
    if _is_public_parameter(value, shape):
        return

    if shape.metadata.get("sensitive"):
        yield value
    elif shape.type_name == "structure" and isinstance(value, dict):
        for name in shape.members.keys() & value.keys():
            if _UNMARKED_SECRET.search(name) and isinstance(value[name], str):
                yield value[name]
            else:
                yield from sensitive_values(value[name], shape.members[name])
    elif shape.type_name == "list" and isinstance(value, list):
        for item in value:
            yield from sensitive_values(item, shape.member)
    elif shape.type_name == "map" and isinstance(value, dict):
        for item in value.values():
            yield from sensitive_values(item, shape.value)


def _is_public_parameter(value: Any, shape: Any) -> bool:
    """SSM's model calls every parameter's value sensitive, though only a SecureString is."""
    if shape.name != "Parameter" or not isinstance(value, dict):
        return False
    return value.get("Type") in ("String", "StringList")
