"""Describes any operation of any service, from botocore's models. Nothing here needs credentials or a network."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import botocore.exceptions

from agent.aws import shapes
from agent.aws.clients import isolated_session
from agent.errors import AgentError

_CLI_NAMES = {"s3api": "s3", "deploy": "codedeploy", "configservice": "config"}
# Operations with these names only read, or set a value outright. EC2's model does not say so.
_SAFE_NAMES = re.compile(
    r"(Batch)?(Describe|Get|Head|List|Lookup|Search)\w*|Query|Scan|Modify\w+Attribute|CreateTags|DeleteTags|ReplaceRoute"
)
# With one of these parameters, a repeat of a call that worked is refused, and so looks like a lost race.
_CONDITIONS = {"ifmatch", "ifnonematch", "writeoffsetbytes"}
# Some calls answer 200, and say in the reply that all or part of the work has failed. No model marks such a field.
# Most are a list, a map or a count, with one of these words in its name.
_FAILURE_WORDS = {"failed", "failures", "error", "errors", "unprocessed", "unsuccessful", "unsuccessfully", "invalid"}
_OTHER_FAILURES = {
    "lambda.Invoke": "FunctionError",
    "logs.PutLogEvents": "rejectedLogEventsInfo",
    "stepfunctions.StartSyncExecution": "error",
}


@functools.cache
def _session() -> Any:
    return isolated_session()


class Operation:
    def __init__(self, service: str, model: Any) -> None:
        self.service = service
        self.model = model
        self.name = str(model.name)

    def __str__(self) -> str:
        return f"{self.service}.{self.name}"

    @property
    def method(self) -> str:
        """The name of the client's method."""
        return str(botocore.xform_name(self.name))

    @property
    def tokens(self) -> list[str]:
        """The parameters by which the service tells a repeat from a new request."""
        return list(self.model.idempotent_members)

    @property
    def only_reads(self) -> bool:
        return self.name.startswith(("Describe", "Get", "Head", "List"))

    def failures_in(self, reply: Mapping[str, Any]) -> list[str]:
        """Return the fields by which this reply reports a failure. What a read finds is never a failure."""
        if self.only_reads or not self.model.output_shape:
            return []
        return [field for field, value in reply.items() if value and self._reports_failure(field)]

    def _reports_failure(self, field: str) -> bool:
        if _OTHER_FAILURES.get(str(self)) == field:
            return True
        shape = self.model.output_shape.members.get(field)
        if shape is None or shape.type_name not in ("list", "map", "integer"):
            return False
        words = botocore.xform_name(field).split("_")
        return any(word in _FAILURE_WORDS for word in words)

    def is_safe_to_repeat(self, parameters: Iterable[str]) -> bool:
        is_conditional = any(shapes.normalized(name) in _CONDITIONS for name in parameters)
        if is_conditional and not self.only_reads:
            return False
        if _SAFE_NAMES.fullmatch(self.name) or self.tokens:
            return True
        is_rest = self.model.metadata["protocol"].startswith("rest")
        return bool(is_rest and self.model.http.get("method") in ("GET", "HEAD", "PUT", "DELETE"))

    def paging(self) -> dict[str, Any] | None:
        """Return botocore's description of how the reply is paged, or None if it is not."""
        try:
            paginators = _session().get_paginator_model(self.service)
            return dict(paginators.get_paginator(self.name))
        except (botocore.exceptions.DataNotFoundError, ValueError):
            return None

    def waiter(self, name: str) -> Any:
        """Return the waiter of that name, which must be one that polls this very operation."""
        try:
            waiters = _session().get_waiter_model(self.service)
        except botocore.exceptions.DataNotFoundError:
            raise AgentError("config_invalid", f"{self.service} has no waiters") from None

        exact_name = shapes.match_name(name, waiters.waiter_names, f"{self.service} has no waiter")
        waiter = waiters.get_waiter(exact_name)
        if waiter.operation != self.name:
            raise AgentError("config_invalid", f"{name} polls {waiter.operation}: give it a step with that call")
        return waiter

    def request(self, given: Mapping[str, Any], is_unresolved: shapes.IsUnresolved = lambda _: False) -> dict[str, Any]:
        """Give each parameter the type that the model asks for. Values that are not known yet pass as they are."""
        if self.model.input_shape:
            return dict(shapes.convert(dict(given), self.model.input_shape, "", is_unresolved))
        if given:
            raise AgentError("config_invalid", f"{self} takes no parameters")
        return {}

    def secrets_in(self, reply: Any) -> Iterator[Any]:
        if self.model.output_shape:
            yield from shapes.sensitive_values(reply, self.model.output_shape)


@functools.cache
def find(text: str) -> Operation:
    """Find `ec2.DescribeTags`, `ec2.describe_tags`, `ec2 describe-tags` or `ec2:DescribeTags`."""
    match = re.fullmatch(r"([\w-]+)[.: ]+([\w-]+)", text.strip())
    if not match:
        raise AgentError("config_invalid", f'"{text}" must be a service and an operation, such as ec2.DescribeTags')
    given_service, given_name = match.groups()
    given_service = _CLI_NAMES.get(given_service, given_service)

    service = shapes.match_name(given_service, _session().get_available_services(), "there is no service")
    model = _session().get_service_model(service)
    name = shapes.match_name(given_name, model.operation_names, f"{service} has no")
    return Operation(service, model.operation_model(name))
