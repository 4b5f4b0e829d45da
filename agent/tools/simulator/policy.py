"""What the caller may do: the part of IAM's policy language that a boot's role needs."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

from .account import Account
from .replies import AwsError, denied
from .request import Request

_OPERATOR = re.compile(r"(?P<kind>String|Arn|Bool|Null)(?P<not>Not)?(?P<test>Equals|Like)?(?P<optional>IfExists)?")
_WILDCARDS = {"*": ".*", "?": "."}


def permitted(
    aws: Account, request: Request, action: str, resource: str, context: Mapping[str, str] | None = None
) -> bool:
    if request.call.auth != "role" or aws.policy is None:
        return True

    keys = {key.lower(): value for key, value in (context or {}).items()}
    keys["aws:requestedregion"] = request.region or ""
    keys["aws:securetransport"] = "true"

    effects = set()
    for statement in _as_list(aws.policy["Statement"]):
        if statement_applies(statement, action, resource, keys):
            effects.add(statement["Effect"])
    return effects == {"Allow"}


def authorize(
    aws: Account,
    request: Request,
    resource: str = "*",
    context: Mapping[str, str] | None = None,
    action: str | None = None,
) -> None:
    action = action or f"{request.call.service}:{request.call.action}"
    if not permitted(aws, request, action, resource, context):
        raise not_authorized(request, action, resource)


def tag_context(service: str, tags: Mapping[str, str]) -> dict[str, str]:
    """Return the condition keys by which a policy can test a resource's tags."""
    context = {}
    for key, value in tags.items():
        context[f"aws:ResourceTag/{key}"] = value
        context[f"{service}:ResourceTag/{key}"] = value
    return context


def not_authorized(request: Request, action: str, resource: str) -> AwsError:
    message = f"User: {request.caller} is not authorized to perform: {action} on resource: {resource}"
    return denied(request, message)


def matches_any(patterns: Iterable[str], text: str) -> bool:
    return any(re.fullmatch(_as_regex(pattern), text, re.DOTALL) for pattern in patterns)


def _as_regex(pattern: str) -> str:
    """Unlike fnmatch, AWS gives brackets no meaning, and writes a plain * ? or $ as ${*} and so on."""
    regex = ""
    for escaped, character in re.findall(r"\$\{([*?$])\}|(.)", pattern, re.DOTALL):
        if character in _WILDCARDS:
            regex += _WILDCARDS[character]
        else:
            regex += re.escape(escaped or character)
    return regex


def could_allow(policy: Mapping[str, Any], action: str, resource: str | None) -> bool:
    """Judge a call that is not made, so that its conditions are not known, nor perhaps its resource.

    An Allow counts if it might apply. A Deny counts only if it is sure to.
    """
    effects = set()
    for statement in _as_list(policy["Statement"]):
        if not _covers(statement, "Action", action):
            continue
        if resource and not _covers(statement, "Resource", resource):
            continue

        is_resource_sure = bool(resource) or "*" in _as_list(statement.get("Resource"))
        is_sure = is_resource_sure and "Condition" not in statement
        if statement["Effect"] == "Allow" or is_sure:
            effects.add(statement["Effect"])
    return effects == {"Allow"}


def statements_in(document: Any) -> list[Any]:
    """Return the statements of a policy, or of what `aws iam get-role-policy` or `get-policy-version` prints.

    Raises ValueError for a statement that cannot be simulated.
    """
    for wrapper in ("PolicyVersion", "Document", "PolicyDocument"):
        if isinstance(document, dict) and wrapper in document:
            document = document[wrapper]

    written = document.get("Statement") if isinstance(document, dict) else None
    statements = _as_list(written)
    for number, statement in enumerate(statements, 1):
        _check_statement(statement, number)
    return statements


def _check_statement(statement: Any, number: int) -> None:
    if not _is_complete(statement):
        raise ValueError(f"statement {number} needs an Effect, an Action and a Resource")

    patterns = []
    for key in ("Action", "NotAction", "Resource", "NotResource"):
        patterns += _as_list(statement.get(key, []))
    conditions = statement.get("Condition", {})
    is_all_text = all(isinstance(pattern, str) for pattern in patterns)
    if not is_all_text or not isinstance(conditions, dict):
        raise ValueError(f"statement {number} is not plain JSON, with no Ref or Fn:: left in it")

    for operator, tests in conditions.items():
        if not _OPERATOR.fullmatch(operator) or not isinstance(tests, dict):
            raise ValueError(f"the condition {operator} of statement {number} is not simulated")


def _is_complete(statement: Any) -> bool:
    if not isinstance(statement, dict):
        return False
    has_action = "Action" in statement or "NotAction" in statement
    has_resource = "Resource" in statement or "NotResource" in statement
    return "Effect" in statement and has_action and has_resource


def statement_applies(statement: Mapping[str, Any], action: str, resource: str, keys: Mapping[str, str]) -> bool:
    """`keys` holds the request's condition keys, in lower case, with their values."""
    if not _covers(statement, "Action", action) or not _covers(statement, "Resource", resource):
        return False
    for operator, tests in statement.get("Condition", {}).items():
        for key, wanted in tests.items():
            if not _condition_holds(operator, _as_list(wanted), keys.get(key.lower())):
                return False
    return True


def _covers(statement: Mapping[str, Any], key: str, text: str) -> bool:
    """`key` is Action or Resource. The statement may have NotAction or NotResource in its place."""
    patterns = _as_list(statement.get(key) or statement.get(f"Not{key}", []))
    if key == "Action":
        # IAM ignores case in actions, but not in resources.
        patterns = [pattern.lower() for pattern in patterns]
        text = text.lower()

    is_named = matches_any(patterns, text)
    return is_named if key in statement else not is_named


def _condition_holds(operator: str, wanted: list[Any], value: str | None) -> bool:
    parts = _OPERATOR.fullmatch(operator)
    if not parts:
        raise NotImplementedError(f"the condition operator {operator} is not simulated")

    texts = [_as_text(item) for item in wanted]
    is_negated = bool(parts["not"])
    if parts["kind"] == "Null":
        return _as_text(value is None) in texts
    if value is None:
        return is_negated or bool(parts["optional"])

    has_wildcards = parts["kind"] == "Arn" or parts["test"] == "Like"
    is_match = matches_any(texts, value) if has_wildcards else value in texts
    return not is_match if is_negated else is_match


def _as_text(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
