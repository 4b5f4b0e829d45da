"""`aws` and `attach` steps in a rehearsal: each takes its reply from a flag, and is held to `--policy`."""

from __future__ import annotations

from typing import Any

from agent.aws import operations
from agent.errors import AgentError, Denied
from agent.steps.action import Context
from agent.steps.options import as_text
from agent.tools.grants import grants_of
from agent.tools.rehearsal.settings import Rehearsal
from agent.tools.simulator.policy import could_allow


def name_of(action: Any) -> str:
    """As `--reply` has it."""
    return f"attach.{action.attach}" if hasattr(action, "attach") else str(operations.find(action.aws))


def check_policy(action: Any, context: Context, rehearsal: Rehearsal) -> None:
    facts = context.aws.instance.identity(context.deadline).facts()
    options = {name.rstrip("_"): list(v) if isinstance(v, tuple) else v for name, v in vars(action).items() if v}

    def arn(service: str, resource: str) -> str:
        return f"arn:aws:{service}:{options.get('region', facts['region'])}:{facts['account']}:{resource}"

    kind = "attach" if "attach" in options else "aws"
    for grant in grants_of(kind, options, lambda value: [as_text(value)], arn) if rehearsal.policy else ():
        for name, resource in ((name, resource) for name in grant.actions for resource in grant.resources):
            is_known = not any(mark in resource for mark in ("*", "?", "\0", "STAND-IN"))
            if not could_allow(rehearsal.policy, name, resource if is_known else None):
                on = f" on {resource}" if is_known else ""
                raise Denied("access_denied", f"--policy does not allow {name}{on}", "compare it with `policy`")


def take_reply(action: Any, reply: Any, context: Context) -> bool:
    if isinstance(reply, dict) and isinstance(reply.get("Error"), dict):
        code = str(reply["Error"].get("Code"))
        error = AgentError("aws_error", f"{name_of(action)}: {code}", answer=code)
        if not hasattr(action, "take_error"):
            raise error
        return bool(action.take_error(error, context))
    return bool(action.take_reply(reply, context))
