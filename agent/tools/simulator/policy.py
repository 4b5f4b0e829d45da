"""What the caller may do: the part of IAM's policy language that a boot's role needs."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from .replies import AwsError, denied
from .request import Request

if TYPE_CHECKING:
    from .simulator import SimulatedAws


def permitted(
    aws: SimulatedAws, request: Request, action: str, resource: str, context: Mapping[str, str] | None = None
) -> bool:
    if request.call.auth != "role" or aws.policy is None:
        return True
    keys = {key.lower(): value for key, value in (context or {}).items()}
    keys["aws:requestedregion"] = request.region or ""
    statements = _listed(aws.policy["Statement"])
    return {each["Effect"] for each in statements if _applies(each, action, resource, keys)} == {"Allow"}


def authorize(
    aws: SimulatedAws,
    request: Request,
    resource: str = "*",
    context: Mapping[str, str] | None = None,
    action: str | None = None,
) -> None:
    action = action or f"{request.call.service}:{request.call.action}"
    if not permitted(aws, request, action, resource, context):
        raise not_authorized(request, action, resource)


def not_authorized(request: Request, action: str, resource: str) -> AwsError:
    message = f"User: {request.caller} is not authorized to perform: {action} on resource: {resource}"
    return denied(request, message)


def wildcard_match(pattern: str, text: str) -> bool:
    """Unlike fnmatch, AWS gives brackets no meaning, and writes a plain * ? or $ as ${*} and so on."""
    wildcards = {"*": ".*", "?": "."}
    pieces = re.findall(r"\$\{([*?$])\}|(.)", pattern, re.DOTALL)
    expression = "".join(wildcards.get(other) or re.escape(escaped or other) for escaped, other in pieces)
    return re.fullmatch(expression, text, re.DOTALL) is not None


def _applies(statement: Mapping[str, Any], action: str, resource: str, keys: Mapping[str, str]) -> bool:
    return (
        any(wildcard_match(pattern.lower(), action.lower()) for pattern in _listed(statement["Action"]))
        and any(wildcard_match(pattern, resource) for pattern in _listed(statement["Resource"]))
        and all(
            _holds(operator, _listed(wanted), keys.get(key.lower()))
            for operator, tests in statement.get("Condition", {}).items()
            for key, wanted in tests.items()
        )
    )


def _holds(operator: str, wanted: list[str], value: str | None) -> bool:
    if operator == "StringEquals":
        return value in wanted
    if operator == "StringLike":
        return value is not None and any(wildcard_match(pattern, value) for pattern in wanted)
    raise NotImplementedError(f"the condition operator {operator} is not simulated")


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
