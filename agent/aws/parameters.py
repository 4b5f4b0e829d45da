"""Parameter Store and Secrets Manager."""

from __future__ import annotations

from typing import Any, NamedTuple

from agent.aws.connection import Aws
from agent.deadline import Deadline
from agent.errors import AgentError


class Value(NamedTuple):
    text: str
    version: str
    secret: bool


def read_parameter(aws: Aws, name: str, deadline: Deadline) -> Value:
    reply = aws.call_patiently(
        "ssm",
        "get_parameter",
        deadline,
        region=_region_in(name),
        subject=f"cannot read parameter {name}",
        Name=name,
        WithDecryption=True,
    )
    return _parameter(reply["Parameter"])


def read_secret(aws: Aws, name: str, deadline: Deadline) -> Value:
    reply = aws.call_patiently(
        "secretsmanager",
        "get_secret_value",
        deadline,
        region=_region_in(name),
        subject=f"cannot read secret {name}",
        SecretId=name,
    )
    try:
        text = reply["SecretString"] if "SecretString" in reply else reply["SecretBinary"].decode()
    except UnicodeDecodeError:
        raise AgentError("lookup_failed", f"secret {name} is binary, not text", "store it as base64") from None
    return Value(text, reply.get("VersionId", ""), True)


def _parameter(found: dict[str, Any]) -> Value:
    return Value(found["Value"], str(found.get("Version", "")), found.get("Type") == "SecureString")


def _region_in(name: str) -> str:
    parts = name.split(":")
    return parts[3] if name.startswith("arn:") and len(parts) > 5 else ""
