"""What the cfn-* commands ask of CloudFormation, and tell it."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from agent.aws.cloudformation import Route, call, signal_resource
from agent.aws.connection import Aws
from agent.aws.instance import Keys
from agent.config.settings import WAIT_HANDLE
from agent.deadline import Deadline
from agent.errors import AgentError, Missing, Throttled, Transient
from agent.redaction import SECRETS
from agent.retry import retry
from agent.signals.wait_handle import put_signal

OUTAGE_SECONDS = 120
DEFAULT_REGION = "us-east-1"


@dataclass(frozen=True)
class Access:
    """How to reach CloudFormation. With no signer, calls carry the instance's identity."""

    signer: Keys | str = field(default="", repr=False)  # keys, or a role's name
    region: str = ""
    url: str = ""
    http_proxy: str = ""
    https_proxy: str = ""
    or_role: bool = False  # whether the instance's role is tried when its identity is refused

    @contextlib.contextmanager
    def routed(self) -> Iterator[None]:
        """Only for these calls: downloads and commands keep the variables that they were given."""
        wanted = {"AWS_ENDPOINT_URL_CLOUDFORMATION": self.url}
        for name, proxy in (("http_proxy", self.http_proxy), ("https_proxy", self.https_proxy)):
            SECRETS.add_url(proxy)
            wanted[name] = proxy
        before = {name: os.environ.get(name) for name, value in wanted.items() if value}
        os.environ.update({name: wanted[name] for name in before})
        try:
            yield
        finally:
            for name, value in before.items():
                del os.environ[name]
                os.environ.update({} if value is None else {name: value})


class Resource(NamedTuple):
    status: str
    physical_id: str
    last_updated: Any
    metadata: Any  # None if it has none


def read_credential_file(path: str) -> Keys:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            if os.fstat(file.fileno()).st_mode & 0o077:
                raise AgentError("no_credentials", f"others have access to {path}", f"chmod 600 {path}")
            fields = dict(re.findall(r"(?m)^[ \t]*(\w+)[ \t]*=[ \t]*(\S*)", file.read(65536)))
    except OSError as error:
        raise AgentError("no_credentials", f"cannot read {path}: {error.strerror}") from None
    if not (fields.get("AWSAccessKeyId") and fields.get("AWSSecretKey")):
        raise AgentError("no_credentials", f"{path} lacks a key", "it needs lines AWSAccessKeyId= and AWSSecretKey=")
    return Keys(fields["AWSAccessKeyId"], fields["AWSSecretKey"])


def signal_wait_handle(given: str, message: dict[str, str], access: Access) -> None:
    try:
        url = WAIT_HANDLE.convert(given)
    except ValueError as error:
        raise AgentError("bad_flags", f"the wait handle's URL {error}", "put it in quotes") from None
    bound = Deadline(OUTAGE_SECONDS)
    with access.routed():
        if not retry(lambda: put_signal(url, message, bound), bound):
            raise AgentError("aws_error", "the wait handle has expired, so its stack is no longer waiting")


class Stack:
    def __init__(self, name: str, access: Access, aws: Aws | None = None) -> None:
        self.name, self._access = name, access
        self.aws = aws or Aws(None, signer=access.signer)

    def describe(self, resource: str, deadline: Deadline) -> Resource:
        bound = deadline.at_most(OUTAGE_SECONDS)
        reply = retry(lambda: self._describe(resource, bound), bound)
        try:
            reply = reply.get("DescribeStackResourceResponse", {}).get("DescribeStackResourceResult", reply)
            detail = reply["StackResourceDetail"]
            return Resource(
                detail.get("ResourceStatus") or "",
                detail.get("PhysicalResourceId") or "",
                detail.get("LastUpdatedTimestamp"),
                json.loads(detail.get("Metadata") or "null"),
            )
        except (LookupError, AttributeError, TypeError, ValueError):
            raise AgentError(
                "aws_error", f"the reply about {resource} is not CloudFormation's", "check --url"
            ) from None

    def metadata(self, resource: str, deadline: Deadline) -> Any:
        if not (metadata := self.describe(resource, deadline).metadata):
            hint = "name the resource that has it; for a group, that is often its launch template"
            raise Missing("config_missing", f"resource {resource} of stack {self.name} has no metadata", hint)
        return metadata

    def signal(self, resource: str, unique_id: str, status: str, deadline: Deadline) -> None:
        bound, may_have_arrived = deadline.at_most(OUTAGE_SECONDS), False

        def attempt() -> None:
            nonlocal may_have_arrived
            try:
                route = self._route(bound)
                with self._access.routed():
                    signal_resource(self.aws, route, self.name, resource, unique_id, status, bound)
            except Transient as error:
                may_have_arrived |= not isinstance(error, Throttled)
                raise
            except AgentError as error:
                if not (may_have_arrived and "already exists" in error.message):
                    raise

        retry(attempt, bound)

    def _describe(self, resource: str, deadline: Deadline) -> Any:
        route, request = self._route(deadline), {"StackName": self.name, "LogicalResourceId": resource}
        with self._access.routed():
            return call(self.aws, route, "DescribeStackResource", deadline, **request)

    def _route(self, deadline: Deadline) -> Route:
        return Route(self.region(deadline), bool(self._access.signer), self._access.or_role)

    def region(self, deadline: Deadline) -> str:
        """AWS's helpers default to us-east-1. That is kept wherever it can be right."""
        if self._access.region:
            return self._access.region
        if in_arn := re.match(r"arn:[\w-]+:cloudformation:([\w-]+):", self.name):
            return in_arn[1]
        return DEFAULT_REGION if self._access.signer else self.aws.own_region(deadline)
