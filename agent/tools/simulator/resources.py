"""The account's simpler resources: a stack, its wait handles, parameters and secrets."""

from __future__ import annotations

import os
import time
import uuid
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, urlencode

from .instance import Instance
from .request import WAIT_HANDLE_BUCKET

# Reported: a wait handle's URL is signed for one second less than a day.
_HANDLE_LIFETIME = 86399


@dataclass
class Stack:
    name: str
    id: str
    resource: str  # This is the logical id that the instance belongs to.
    status: str
    metadata: dict[str, Any]  # The keys are logical ids, and naming one here makes it exist.
    resource_status: dict[str, str] = field(default_factory=dict)  # Other resources have the stack's status.
    identity_auth: bool = True
    signals: list[str] = field(default_factory=list)
    senders: set[tuple[str, str]] = field(default_factory=set)

    @property
    def resources(self) -> list[str]:
        return sorted({self.resource, *self.metadata, *self.resource_status})

    @property
    def tags(self) -> dict[str, str]:
        return {
            "aws:cloudformation:stack-name": self.name,
            "aws:cloudformation:stack-id": self.id,
            "aws:cloudformation:logical-id": self.resource,
        }


class WaitHandles:
    def __init__(self) -> None:
        self.signals: list[dict[str, Any]] = []
        self.expired: dict[str, bool] = {}  # The keys are the path and query of each handle that was issued.
        self.senders: set[tuple[str, str]] = set()

    def issue(self, instance: Instance, expired: bool) -> str:
        """Return the path and query of a new handle."""
        age = 2 * _HANDLE_LIFETIME if expired else 0
        signed_at = time.gmtime(time.time() - age)
        scope = f"{time.strftime('%Y%m%d', signed_at)}/{instance.region}/s3/aws4_request"
        query = {
            "X-Amz-Algorithm": "AWS4-HMAC-SHA256",
            "X-Amz-Date": time.strftime("%Y%m%dT%H%M%SZ", signed_at),
            "X-Amz-SignedHeaders": "host",
            "X-Amz-Expires": _HANDLE_LIFETIME,
            "X-Amz-Credential": f"SIMULATEDHANDLE00000/{scope}",
            "X-Amz-Signature": os.urandom(32).hex(),
        }
        key = quote(instance.arn("cloudformation", f"stack/web/{os.urandom(8).hex()}/Handle"))
        target = f"/{WAIT_HANDLE_BUCKET}{instance.region}/{key}?{urlencode(query)}"
        self.expired[target] = expired
        return target


@dataclass(frozen=True)
class ParameterVersion:
    value: str
    secure: bool
    modified: float


class Parameters:
    def __init__(self) -> None:
        self.versions: dict[str, list[ParameterVersion]] = {}

    def put(self, name: str, value: str, secure: bool = False) -> None:
        version = ParameterVersion(value, secure, time.time())
        self.versions.setdefault(name, []).append(version)


@dataclass(frozen=True)
class SecretVersion:
    id: str
    value: str | bytes
    created: float


class Secrets:
    def __init__(self) -> None:
        self.versions: dict[str, list[SecretVersion]] = {}

    def put(self, name: str, value: str | bytes) -> None:
        version = SecretVersion(str(uuid.uuid4()), value, time.time())
        self.versions.setdefault(name, []).append(version)
