"""Secrets Manager."""

from __future__ import annotations

import base64
import time
import uuid
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .policy import authorize
from .replies import AwsError, required, result
from .request import Request
from .server import Reply

if TYPE_CHECKING:
    from .simulator import SimulatedAws

_SUFFIX = "-a1B2c3"  # AWS ends a secret's ARN with six random characters


@dataclass(frozen=True)
class _Version:
    id: str
    value: str | bytes
    created: float


class Secrets:
    def __init__(self) -> None:
        self.versions: dict[str, list[_Version]] = {}

    def put(self, name: str, value: str | bytes) -> None:
        self.versions.setdefault(name, []).append(_Version(str(uuid.uuid4()), value, time.time()))


def get_secret_value(aws: SimulatedAws, request: Request) -> Reply:
    names, stages = _find(aws, request)
    version_id = request.params.get("VersionId")
    wanted = request.params.get("VersionStage", None if version_id else "AWSCURRENT")
    # A version that has lost its stages can still be read by its id, until there are over a hundred.
    stage_of = {version.id: stage for stage, version in stages.items()}
    for version in aws.secrets.versions[names["Name"]]:
        stage = stage_of.get(version.id)
        if wanted in (None, stage) and version_id in (None, version.id):
            if isinstance(version.value, bytes):
                value = {"SecretBinary": base64.b64encode(version.value).decode()}
            else:
                value = {"SecretString": version.value}
            about = {"VersionId": version.id, "VersionStages": [stage] if stage else [], "CreatedDate": version.created}
            return result(request, {**names, **about, **value})
    raise AwsError(400, "ResourceNotFoundException", "Secrets Manager can't find the specified secret value.")


def describe_secret(aws: SimulatedAws, request: Request) -> Reply:
    names, stages = _find(aws, request)
    ids = {version.id: [stage] for stage, version in stages.items()}
    return result(request, {**names, "VersionIdsToStages": ids, "LastChangedDate": stages["AWSCURRENT"].created})


def _find(aws: SimulatedAws, request: Request) -> tuple[dict[str, str], dict[str, _Version]]:
    """Return the secret's name and ARN, and its versions by stage."""
    name, prefix = required(request, "SecretId"), aws.instance.arn("secretsmanager", "secret:")
    if name.startswith(prefix):
        name = name.removeprefix(prefix).removesuffix(_SUFFIX)
    arn = prefix + name + _SUFFIX
    authorize(aws, request, arn)
    if name not in aws.secrets.versions or request.call.fault == "absent":
        raise AwsError(400, "ResourceNotFoundException", "Secrets Manager can't find the specified secret.")
    stages = dict(zip(("AWSCURRENT", "AWSPREVIOUS"), reversed(aws.secrets.versions[name])))
    return {"Name": name, "ARN": arn}, stages
