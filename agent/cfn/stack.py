"""Makes the cfn-* commands' calls to CloudFormation: reading a resource, and sending a signal."""

from __future__ import annotations

import contextlib
import json
import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from agent.aws.cloudformation import Route, call, resource_detail, signal_resource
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
_LONGEST_CREDENTIAL_FILE = 65536
_KEY_AND_VALUE = re.compile(r"^[ \t]*(\w+)[ \t]*=[ \t]*(\S*)", re.MULTILINE)


@dataclass(frozen=True)
class Access:
    """How to reach CloudFormation. With no signer, calls carry the instance's identity."""

    signer: Keys | str = field(default="", repr=False)  # This is keys, or a role's name.
    region: str = ""
    url: str = ""
    http_proxy: str = ""
    https_proxy: str = ""
    or_role: bool = False  # Whether the instance's role is tried when its identity is refused.

    @contextlib.contextmanager
    def routed(self) -> Iterator[None]:
        """Set the endpoint and the proxies for a while. Downloads and commands keep the variables that they had."""
        SECRETS.add_url(self.http_proxy)
        SECRETS.add_url(self.https_proxy)
        variables = {
            "AWS_ENDPOINT_URL_CLOUDFORMATION": self.url,
            "http_proxy": self.http_proxy,
            "https_proxy": self.https_proxy,
        }

        old_values = {}
        for name, value in variables.items():
            if value:
                old_values[name] = os.environ.get(name)
                os.environ[name] = value
        try:
            yield
        finally:
            for name, old_value in old_values.items():
                if old_value is None:
                    del os.environ[name]
                else:
                    os.environ[name] = old_value


class Resource(NamedTuple):
    status: str
    physical_id: str
    last_updated: Any
    metadata: Any  # This is None if the resource has none.


def read_credential_file(path: str) -> Keys:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            if os.fstat(file.fileno()).st_mode & (stat.S_IRWXG | stat.S_IRWXO):
                raise AgentError("no_credentials", f"others have access to {path}", f"chmod 600 {path}")
            fields = dict(_KEY_AND_VALUE.findall(file.read(_LONGEST_CREDENTIAL_FILE)))
    except OSError as error:
        raise AgentError("no_credentials", f"cannot read {path}: {error.strerror}") from None

    if not fields.get("AWSAccessKeyId") or not fields.get("AWSSecretKey"):
        raise AgentError("no_credentials", f"{path} lacks a key", "it needs lines AWSAccessKeyId= and AWSSecretKey=")
    return Keys(fields["AWSAccessKeyId"], fields["AWSSecretKey"])


def signal_wait_handle(given: str, message: dict[str, str], access: Access) -> None:
    try:
        url = WAIT_HANDLE.convert(given)
    except ValueError as error:
        raise AgentError("bad_flags", f"the wait handle's URL {error}", "put it in quotes") from None

    deadline = Deadline(OUTAGE_SECONDS)
    with access.routed():
        is_accepted = retry(lambda: put_signal(url, message, deadline), deadline)
    if not is_accepted:
        raise AgentError("aws_error", "the wait handle has expired, so its stack is no longer waiting")


class Stack:
    def __init__(self, name: str, access: Access, aws: Aws | None = None) -> None:
        self.name = name
        self._access = access
        self.aws = aws or Aws(None, signer=access.signer)

    def describe(self, resource: str, deadline: Deadline) -> Resource:
        deadline = deadline.at_most(OUTAGE_SECONDS)
        reply = retry(lambda: self._describe_once(resource, deadline), deadline)
        try:
            return _parse_resource(reply)
        except (LookupError, AttributeError, TypeError, ValueError):
            message = f"the reply about {resource} is not CloudFormation's"
            raise AgentError("aws_error", message, "check --url") from None

    def metadata(self, resource: str, deadline: Deadline) -> Any:
        metadata = self.describe(resource, deadline).metadata
        if not metadata:
            hint = "name the resource that has it; for a group, that is often its launch template"
            raise Missing("config_missing", f"resource {resource} of stack {self.name} has no metadata", hint)
        return metadata

    def signal(self, resource: str, unique_id: str, status: str, deadline: Deadline) -> None:
        deadline = deadline.at_most(OUTAGE_SECONDS)
        may_have_arrived = False

        def attempt() -> None:
            nonlocal may_have_arrived
            try:
                route = self._route(deadline)
                with self._access.routed():
                    signal_resource(self.aws, route, self.name, resource, unique_id, status, deadline)
            except Transient as error:
                if not isinstance(error, Throttled):
                    may_have_arrived = True
                raise
            except AgentError as error:
                # If an earlier attempt arrived and only its reply was lost, this one is refused as a repeat.
                is_own_repeat = may_have_arrived and "already exists" in error.message
                if not is_own_repeat:
                    raise

        retry(attempt, deadline)

    def _describe_once(self, resource: str, deadline: Deadline) -> Any:
        route = self._route(deadline)
        request = {"StackName": self.name, "LogicalResourceId": resource}
        with self._access.routed():
            return call(self.aws, route, "DescribeStackResource", deadline, **request)

    def _route(self, deadline: Deadline) -> Route:
        return Route(self.region(deadline), bool(self._access.signer), self._access.or_role)

    def region(self, deadline: Deadline) -> str:
        """AWS's helpers default to us-east-1. That is kept wherever it can be right."""
        if self._access.region:
            return self._access.region

        arn = re.match(r"arn:[\w-]+:cloudformation:(?P<region>[\w-]+):", self.name)
        if arn:
            return arn["region"]
        if self._access.signer:
            return DEFAULT_REGION
        return self.aws.own_region(deadline)


def _parse_resource(reply: Any) -> Resource:
    detail = resource_detail(reply)
    return Resource(
        status=detail.get("ResourceStatus") or "",
        physical_id=detail.get("PhysicalResourceId") or "",
        last_updated=detail.get("LastUpdatedTimestamp"),
        metadata=json.loads(detail.get("Metadata") or "null"),
    )
