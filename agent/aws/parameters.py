"""Reads values, and their versions, from Parameter Store and Secrets Manager."""

from __future__ import annotations

import time
from typing import Any, NamedTuple

from agent.aws.connection import Aws
from agent.deadline import Deadline
from agent.errors import AgentError, Denied, Missing, Transient

SECRET_REFERENCE = "/aws/reference/secretsmanager/"
NAMES_PER_CALL = 10  # GetParameters takes no more.
ARN_FIELDS = 6


class Value(NamedTuple):
    text: str
    version: str
    secret: bool


def read(aws: Aws, kind: str, name: str, deadline: Deadline) -> Value:
    """Read the current value. `kind` is the lookup's name: ssm or secret."""
    if kind == "secret":
        return read_secret(aws, name, deadline)
    return read_parameter(aws, name, deadline)


def read_version(aws: Aws, kind: str, name: str, version: str, deadline: Deadline) -> Value:
    """Read the value as it was when an earlier read gave that version. Both services keep the last hundred."""
    if kind == "secret":
        return read_secret(aws, name, deadline, version_id=version)

    number = version.partition(" ")[0]
    value = read_parameter(aws, f"{_without_selector(name)}:{number}", deadline)
    if value.version != version:
        raise Missing("not_found", f"parameter {name} was deleted and made again, so version {version} is gone")
    return value


def read_parameter(aws: Aws, name: str, deadline: Deadline) -> Value:
    return _get_parameter(aws, name, deadline, decrypt=True)


def read_parameters(aws: Aws, names: list[str], deadline: Deadline) -> dict[str, Value]:
    """Read as many as can be had in batches. That is an IAM action of its own, which the role need not have."""
    plain_names = [name for name in names if ":" not in name]
    values = {}
    for start in range(0, len(plain_names), NAMES_PER_CALL):
        batch = plain_names[start : start + NAMES_PER_CALL]
        try:
            reply = aws.call_patiently("ssm", "get_parameters", deadline, Names=batch, WithDecryption=True)
        except Transient:
            raise  # Reading them one by one would make an outage ten times worse.
        except AgentError:
            break
        for parameter in reply.get("Parameters", []):
            values[parameter["Name"]] = _parse_parameter(parameter)
    return values


def read_secret(aws: Aws, name: str, deadline: Deadline, *, version_id: str | None = None) -> Value:
    request = {"SecretId": name}
    if version_id is not None:
        request["VersionId"] = version_id
    reply = aws.call_patiently(
        "secretsmanager",
        "get_secret_value",
        deadline,
        region=_region_in(name),
        subject=f"cannot read secret {name}",
        **request,
    )
    return Value(_secret_text(name, reply), reply.get("VersionId", ""), secret=True)


def parameter_version(aws: Aws, name: str, deadline: Deadline) -> str:
    """Nothing is decrypted, but for a reference to a secret, which cannot be read otherwise."""
    return _get_parameter(aws, name, deadline, decrypt=name.startswith(SECRET_REFERENCE)).version


def secret_version(aws: Aws, name: str, deadline: Deadline) -> str:
    """The secret's value is read only if the role may not describe the secret."""
    try:
        reply = aws.call_patiently(
            "secretsmanager",
            "describe_secret",
            deadline,
            region=_region_in(name),
            subject=f"cannot describe secret {name}",
            SecretId=name,
        )
    except Denied:
        return read_secret(aws, name, deadline).version

    if not reply.get("DeletedDate"):
        for version, stages in reply.get("VersionIdsToStages", {}).items():
            if "AWSCURRENT" in stages:
                return str(version)
    raise Missing("not_found", f"secret {name} has no current value")


def _get_parameter(aws: Aws, name: str, deadline: Deadline, *, decrypt: bool) -> Value:
    reply = aws.call_patiently(
        "ssm",
        "get_parameter",
        deadline,
        region=_region_in(name),
        subject=f"cannot read parameter {name}",
        Name=name,
        WithDecryption=decrypt,
    )
    return _parse_parameter(reply["Parameter"])


def _parse_parameter(parameter: dict[str, Any]) -> Value:
    version = str(parameter.get("Version", ""))
    # A parameter that is deleted and made again starts at 1 again, so the time is part of its version.
    modified = parameter.get("LastModifiedDate")
    if modified:
        version += time.strftime(" of %Y-%m-%dT%H:%M:%SZ", modified.utctimetuple())
    return Value(parameter["Value"], version, secret=parameter.get("Type") == "SecureString")


def _secret_text(name: str, reply: dict[str, Any]) -> str:
    if "SecretString" in reply:
        return str(reply["SecretString"])
    try:
        return str(reply["SecretBinary"].decode())
    except UnicodeDecodeError:
        raise AgentError("lookup_failed", f"secret {name} is binary, not text", "store it as base64") from None


def _without_selector(name: str) -> str:
    """Drop the version or the label that may follow a parameter's name, after a colon."""
    fields = name.split(":")
    if name.startswith("arn:"):
        return ":".join(fields[:ARN_FIELDS])
    return fields[0]


def _region_in(name: str) -> str:
    """Return the region of arn:partition:service:region:account:resource, or nothing for a plain name."""
    fields = name.split(":")
    if name.startswith("arn:") and len(fields) >= ARN_FIELDS:
        return fields[3]
    return ""
