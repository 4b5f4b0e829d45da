"""Secrets Manager's API."""

from __future__ import annotations

import base64

from .account import Account
from .policy import authorize
from .replies import AwsError, required, result
from .request import Request
from .resources import SecretVersion
from .server import Reply

# AWS ends a secret's ARN with six random characters.
_ARN_SUFFIX = "-a1B2c3"


def get_secret_value(aws: Account, request: Request) -> Reply:
    name = _authorized_name(aws, request)
    versions = aws.secrets.versions[name]
    stages = _stages_by_version(versions)
    version = _requested_version(request, versions, stages)

    fields = {
        "Name": name,
        "ARN": _arn(aws, name),
        "VersionId": version.id,
        "VersionStages": stages.get(version.id, []),
        "CreatedDate": version.created,
    }
    if isinstance(version.value, bytes):
        fields["SecretBinary"] = base64.b64encode(version.value).decode()
    else:
        fields["SecretString"] = version.value
    return result(request, fields)


def describe_secret(aws: Account, request: Request) -> Reply:
    name = _authorized_name(aws, request)
    versions = aws.secrets.versions[name]
    fields = {
        "Name": name,
        "ARN": _arn(aws, name),
        "VersionIdsToStages": _stages_by_version(versions),
        "LastChangedDate": versions[-1].created,
    }
    return result(request, fields)


def _authorized_name(aws: Account, request: Request) -> str:
    """Return the name of the secret that the request is for, which may give its ARN instead."""
    name = required(request, "SecretId")
    arn_prefix = aws.instance.arn("secretsmanager", "secret:")
    if name.startswith(arn_prefix):
        name = name.removeprefix(arn_prefix).removesuffix(_ARN_SUFFIX)

    authorize(aws, request, _arn(aws, name))
    if name not in aws.secrets.versions or request.call.fault == "absent":
        raise AwsError(400, "ResourceNotFoundException", "Secrets Manager can't find the specified secret.")
    return name


def _arn(aws: Account, name: str) -> str:
    return aws.instance.arn("secretsmanager", f"secret:{name}{_ARN_SUFFIX}")


def _stages_by_version(versions: list[SecretVersion]) -> dict[str, list[str]]:
    stages = {versions[-1].id: ["AWSCURRENT"]}
    if len(versions) > 1:
        stages[versions[-2].id] = ["AWSPREVIOUS"]
    return stages


def _requested_version(request: Request, versions: list[SecretVersion], stages: dict[str, list[str]]) -> SecretVersion:
    wanted_id = request.params.get("VersionId")
    default_stage = None if wanted_id else "AWSCURRENT"
    wanted_stage = request.params.get("VersionStage", default_stage)

    # A version that has lost its stages can still be read by its id, until there are over a hundred.
    for version in versions:
        has_id = wanted_id is None or wanted_id == version.id
        has_stage = wanted_stage is None or wanted_stage in stages.get(version.id, [])
        if has_id and has_stage:
            return version
    raise AwsError(400, "ResourceNotFoundException", "Secrets Manager can't find the specified secret value.")
