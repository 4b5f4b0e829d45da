"""Parameter Store and Secrets Manager."""

from __future__ import annotations

import time
from typing import Any, NamedTuple

from agent.aws.connection import Aws
from agent.deadline import Deadline
from agent.errors import AgentError, Denied, Missing, Transient

SECRET_REFERENCE = "/aws/reference/secretsmanager/"


class Value(NamedTuple):
    text: str
    version: str
    secret: bool


def read(aws: Aws, kind: str, name: str, deadline: Deadline) -> Value:
    """`kind` is the lookup's name: ssm or secret."""
    return read_secret(aws, name, deadline) if kind == "secret" else read_parameter(aws, name, deadline)


def read_version(aws: Aws, kind: str, name: str, version: str, deadline: Deadline) -> Value:
    """As it was when an earlier read gave that version. Both services keep the last hundred."""
    if kind == "secret":
        return read_secret(aws, name, deadline, VersionId=version)
    # The name may end in a version or a label already. An ARN has five colons of its own.
    bare_name = ":".join(name.split(":")[: 6 if name.startswith("arn:") else 1])
    value = read_parameter(aws, f"{bare_name}:{version.partition(' ')[0]}", deadline)
    if value.version != version:
        raise Missing("not_found", f"parameter {name} was deleted and made again, so version {version} is gone")
    return value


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


def read_parameters(aws: Aws, names: list[str], deadline: Deadline) -> dict[str, Value]:
    """As many as can be had, ten a call. It is an IAM action of its own, which the role need not have."""
    plain, found = [name for name in names if ":" not in name], {}
    try:
        for start in range(0, len(plain), 10):
            some = plain[start : start + 10]
            reply = aws.call_patiently("ssm", "get_parameters", deadline, Names=some, WithDecryption=True)
            found.update({parameter["Name"]: _parameter(parameter) for parameter in reply.get("Parameters", [])})
    except Transient:
        raise  # reading them one by one would make it ten times worse
    except AgentError:
        pass
    return found


def read_secret(aws: Aws, name: str, deadline: Deadline, **version: Any) -> Value:
    reply = aws.call_patiently(
        "secretsmanager",
        "get_secret_value",
        deadline,
        region=_region_in(name),
        subject=f"cannot read secret {name}",
        SecretId=name,
        **version,
    )
    try:
        text = reply["SecretString"] if "SecretString" in reply else reply["SecretBinary"].decode()
    except UnicodeDecodeError:
        raise AgentError("lookup_failed", f"secret {name} is binary, not text", "store it as base64") from None
    return Value(text, reply.get("VersionId", ""), True)


def parameter_version(aws: Aws, name: str, deadline: Deadline) -> str:
    """Nothing is decrypted, but for a reference to a secret, which cannot be read otherwise."""
    request: dict[str, Any] = {"region": _region_in(name), "subject": f"cannot read parameter {name}", "Name": name}
    reply = aws.call_patiently(
        "ssm", "get_parameter", deadline, WithDecryption=name.startswith(SECRET_REFERENCE), **request
    )
    return _parameter(reply["Parameter"]).version


def secret_version(aws: Aws, name: str, deadline: Deadline) -> str:
    """The value is read only by those who may not describe the secret."""
    request = {"region": _region_in(name), "subject": f"cannot describe secret {name}", "SecretId": name}
    try:
        reply = aws.call_patiently("secretsmanager", "describe_secret", deadline, **request)
    except Denied:
        return read_secret(aws, name, deadline).version
    current = [version for version, stages in reply.get("VersionIdsToStages", {}).items() if "AWSCURRENT" in stages]
    if not current or reply.get("DeletedDate"):
        raise Missing("not_found", f"secret {name} has no current value")
    return str(current[0])


def _parameter(found: dict[str, Any]) -> Value:
    version = str(found.get("Version", ""))
    if modified := found.get("LastModifiedDate"):  # one that is deleted and made again starts at 1 again
        version += time.strftime(" of %Y-%m-%dT%H:%M:%SZ", modified.utctimetuple())
    return Value(found["Value"], version, found.get("Type") == "SecureString")


def _region_in(name: str) -> str:
    parts = name.split(":")
    return parts[3] if name.startswith("arn:") and len(parts) > 5 else ""
