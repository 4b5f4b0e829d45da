"""What the caller may do: the part of IAM's policy language that a boot's role needs."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from .replies import AwsError, denied
from .request import Request

if TYPE_CHECKING:
    from .simulator import SimulatedAws

_OPERATOR = re.compile(r"(?P<kind>String|Arn|Bool|Null)(?P<not>Not)?(?P<test>Equals|Like)?(?P<optional>IfExists)?")


def permitted(
    aws: SimulatedAws, request: Request, action: str, resource: str, context: Mapping[str, str] | None = None
) -> bool:
    if request.call.auth != "role" or aws.policy is None:
        return True
    keys = {key.lower(): value for key, value in (context or {}).items()}
    keys.update({"aws:requestedregion": request.region or "", "aws:securetransport": "true"})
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


def could_allow(policy: Mapping[str, Any], action: str, resource: str | None) -> bool:
    """For a call that is not made, so that its conditions are not known; nor perhaps its resource."""
    effects = set()
    for statement in _listed(policy["Statement"]):
        is_sure = "Condition" not in statement and (resource or "*" in _listed(statement.get("Resource")))
        names_it = _names(statement, "Action", action.lower()) and (
            not resource or _names(statement, "Resource", resource)
        )
        if names_it and (statement["Effect"] == "Allow" or is_sure):
            effects.add(statement["Effect"])
    return effects == {"Allow"}


def statements_in(document: Any) -> list[Any]:
    """Of a policy, or of what `aws iam get-role-policy` or `get-policy-version` prints. Raises ValueError."""
    for key in ("PolicyVersion", "Document", "PolicyDocument"):
        document = document.get(key, document) if isinstance(document, dict) else document
    statements = _listed(document.get("Statement")) if isinstance(document, dict) else [None]
    for number, one in enumerate(statements, 1):
        parts = ({"Effect"}, {"Action", "NotAction"}, {"Resource", "NotResource"})
        if not (isinstance(one, dict) and all(keys & one.keys() for keys in parts)):
            raise ValueError(f"statement {number} needs an Effect, an Action and a Resource")
        texts = [text for key in one.keys() & (parts[1] | parts[2]) for text in _listed(one[key])]
        tests = one.get("Condition", {})
        if not (all(isinstance(text, str) for text in texts) and isinstance(tests, dict)):
            raise ValueError(f"statement {number} is not plain JSON, with no Ref or Fn:: left in it")
        for operator in tests:
            if not (_OPERATOR.fullmatch(operator) and isinstance(tests[operator], dict)):
                raise ValueError(f"the condition {operator} of statement {number} is not simulated")
    return statements


def _names(statement: Mapping[str, Any], key: str, text: str) -> bool:
    patterns = _listed(statement.get(key) or statement.get(f"Not{key}", []))
    matches = any(wildcard_match(pattern.lower() if key == "Action" else pattern, text) for pattern in patterns)
    return matches == (key in statement)


def _applies(statement: Mapping[str, Any], action: str, resource: str, keys: Mapping[str, str]) -> bool:
    return (
        _names(statement, "Action", action.lower())
        and _names(statement, "Resource", resource)
        and all(
            _holds(operator, _listed(wanted), keys.get(key.lower()))
            for operator, tests in statement.get("Condition", {}).items()
            for key, wanted in tests.items()
        )
    )


def _holds(operator: str, wanted: list[Any], value: str | None) -> bool:
    if not (parts := _OPERATOR.fullmatch(operator)):
        raise NotImplementedError(f"the condition operator {operator} is not simulated")
    texts = [str(one).lower() if isinstance(one, bool) else str(one) for one in wanted]
    if parts["kind"] == "Null":
        return str(value is None).lower() in texts
    if value is None:
        return bool(parts["not"] or parts["optional"])
    is_exact = parts["kind"] != "Arn" and parts["test"] != "Like"
    return (value in texts if is_exact else any(wildcard_match(text, value) for text in texts)) != bool(parts["not"])


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
