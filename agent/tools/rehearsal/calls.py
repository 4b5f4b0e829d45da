"""`aws` and `attach` steps in a rehearsal: each takes its reply from a flag, and is held to `--policy`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from agent.aws import operations
from agent.errors import AgentError, Denied
from agent.inputs.names import ANY
from agent.steps.action import Context
from agent.steps.options import as_text
from agent.tools.grants import grants_of
from agent.tools.rehearsal.settings import STAND_IN, Rehearsal
from agent.tools.simulator.policy import could_allow

STEP_KINDS = ("aws", "attach")
# An ARN that holds one of these has a part that only a real boot would know.
_UNKNOWN_MARKS = ("*", "?", ANY, STAND_IN)


def name_of(action: Any) -> str:
    """Return the name by which `--reply` knows the step's call."""
    if hasattr(action, "attach"):
        return f"attach.{action.attach}"
    return str(operations.find(action.aws))


def check_policy(action: Any, context: Context) -> None:
    """Raise Denied if the policy that was given with `--policy` cannot allow the step's calls."""
    policy = Rehearsal.current().policy
    facts = context.aws.instance.identity(context.deadline).facts()
    if not policy:
        return

    options = _options_of(action)
    kind = "attach" if "attach" in options else "aws"
    region = options.get("region", facts["region"])

    def arn(service: str, resource: str) -> str:
        return f"arn:aws:{service}:{region}:{facts['account']}:{resource}"

    for grant in grants_of(kind, options, lambda value: [as_text(value)], arn):
        for iam_action in grant.actions:
            for resource in grant.resources:
                _check_permission(policy, iam_action, resource)


def _options_of(action: Any) -> dict[str, Any]:
    """Return the options that are set, as a config writes them: `with_` is `with`, and a tuple is a list."""
    options = {}
    for name, value in vars(action).items():
        if value:
            options[name.rstrip("_")] = list(value) if isinstance(value, tuple) else value
    return options


def _check_permission(policy: Mapping[str, Any], iam_action: str, resource: str) -> None:
    is_known = not any(mark in resource for mark in _UNKNOWN_MARKS)
    if could_allow(policy, iam_action, resource if is_known else None):
        return
    message = f"--policy does not allow {iam_action}"
    if is_known:
        message += f" on {resource}"
    raise Denied("access_denied", message, "compare it with `policy`")


def has_reply(action: Any) -> bool:
    return name_of(action) in Rehearsal.current().replies


def take_reply(action: Any, context: Context) -> bool:
    """Hand the step the reply that `--reply` gave, and return whether the step changed anything."""
    name = name_of(action)
    reply = Rehearsal.current().replies[name]
    is_error = isinstance(reply, dict) and isinstance(reply.get("Error"), dict)
    if not is_error:
        return bool(action.take_reply(reply, context))

    code = str(reply["Error"].get("Code"))
    error = AgentError("aws_error", f"{name}: {code}", answer=code)
    if not hasattr(action, "take_error"):
        raise error
    return bool(action.take_error(error, context))
