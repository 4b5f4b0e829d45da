"""Any operation of any service, as botocore's models describe it. Nothing here needs credentials or a network."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Callable

import botocore.exceptions
import botocore.session

from agent.errors import AgentError, suggestion

_CLI_NAMES = {"s3api": "s3", "deploy": "codedeploy", "configservice": "config"}
# The models of ECR, STS, SSM and others leave these fields unmarked. Most other tokens only page or deduplicate.
_UNMARKED_SECRET = re.compile(
    r"((authorization|session|access|refresh|auth|^id)token|(secret|secretaccess|private)key|activationcode|password)$",
    re.IGNORECASE,
)
# These only read, or set a value outright. EC2's model does not say so.
_SAFE_NAMES = re.compile(
    r"(Batch)?(Describe|Get|Head|List|Lookup|Search)\w*|Query|Scan|Modify\w+Attribute|CreateTags|DeleteTags|ReplaceRoute"
)
# With one of these, a repeat of a call that worked is refused, and so looks like a lost race.
_CONDITIONS = {"ifmatch", "ifnonematch", "writeoffsetbytes"}
# Some calls answer 200, and say in the reply that all or part of the work has failed. No model marks such a field.
# Most are a list, a map or a count, with one of these words in its name.
_FAILURE_WORDS = {"failed", "failures", "error", "errors", "unprocessed", "unsuccessful", "unsuccessfully", "invalid"}
_OTHER_FAILURES = {
    "lambda.Invoke": "FunctionError",
    "logs.PutLogEvents": "rejectedLogEventsInfo",
    "stepfunctions.StartSyncExecution": "error",
}
_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@functools.cache
def _session() -> Any:
    """It reads nothing of ~/.aws, which a step may have written for its own ends."""
    unset: Any = dict.fromkeys(("config_file", "credentials_file"), (None, None, os.devnull, None))
    return botocore.session.Session({**unset, "profile": (None, None, None, None)})


class Operation:
    def __init__(self, service: str, model: Any) -> None:
        self.service, self.model, self.name = service, model, str(model.name)

    def __str__(self) -> str:
        return f"{self.service}.{self.name}"

    @property
    def method(self) -> str:
        return str(botocore.xform_name(self.name))

    @property
    def tokens(self) -> list[str]:
        """The parameters by which the service tells a repeat from a new request."""
        return list(self.model.idempotent_members)

    @property
    def only_reads(self) -> bool:
        return self.name.startswith(("Describe", "Get", "Head", "List"))

    def failures_in(self, reply: Mapping[str, Any]) -> list[str]:
        """The fields by which this reply reports a failure. What a read finds is an answer, and never one."""
        if self.only_reads or not self.model.output_shape:
            return []
        return [field for field, value in reply.items() if value and self._reports_failure(field)]

    def _reports_failure(self, field: str) -> bool:
        if _OTHER_FAILURES.get(str(self)) == field:
            return True
        shape = self.model.output_shape.members.get(field)
        is_tally = shape is not None and shape.type_name in ("list", "map", "integer")
        words = botocore.xform_name(field).split("_")
        return is_tally and not _FAILURE_WORDS.isdisjoint(words)

    def is_safe_to_repeat(self, parameters: Iterable[str]) -> bool:
        if not self.only_reads and _CONDITIONS & set(map(_plain, parameters)):
            return False
        is_rest = self.model.metadata["protocol"].startswith("rest")
        by_method = is_rest and self.model.http.get("method") in ("GET", "HEAD", "PUT", "DELETE")
        return bool(_SAFE_NAMES.fullmatch(self.name) or self.tokens or by_method)

    def paging(self) -> dict[str, Any] | None:
        try:
            return dict(_session().get_paginator_model(self.service).get_paginator(self.name))
        except (botocore.exceptions.DataNotFoundError, ValueError):
            return None

    def waiter(self, name: str) -> Any:
        """It must be one that polls this very operation."""
        try:
            model = _session().get_waiter_model(self.service)
        except botocore.exceptions.DataNotFoundError:
            raise AgentError("config_invalid", f"{self.service} has no waiters") from None
        waiter = model.get_waiter(_choose(name, model.waiter_names, f"{self.service} has no waiter"))
        if waiter.operation != self.name:
            raise AgentError("config_invalid", f"{name} polls {waiter.operation}: give it a step with that call")
        return waiter

    def request(self, given: Mapping[str, Any], is_open: Callable[[object], bool] = lambda _: False) -> dict[str, Any]:
        """With each value of the type that the model asks for. Those that are still open pass as they are."""
        if not self.model.input_shape:
            if given:
                raise AgentError("config_invalid", f"{self} takes no parameters")
            return {}
        return dict(_typed(dict(given), self.model.input_shape, "", is_open))

    def secrets_in(self, reply: Any) -> Iterator[Any]:
        return _sensitive(reply, self.model.output_shape) if self.model.output_shape else iter(())


@functools.cache
def find(text: str) -> Operation:
    """`ec2.DescribeTags`, `ec2.describe_tags`, `ec2 describe-tags` or `ec2:DescribeTags`."""
    if not (words := re.fullmatch(r"([\w-]+)[.: ]+([\w-]+)", text.strip())):
        raise AgentError("config_invalid", f'"{text}" must be a service and an operation, such as ec2.DescribeTags')
    wanted = _CLI_NAMES.get(words[1], words[1])
    service = _choose(wanted, _session().get_available_services(), "there is no service")
    model = _session().get_service_model(service)
    return Operation(service, model.operation_model(_choose(words[2], model.operation_names, f"{service} has no")))


def _plain(name: str) -> str:
    return re.sub("[-_]", "", name).lower()


def _choose(word: str, names: Any, lack: str) -> str:
    by_plain = {_plain(name): str(name) for name in names}
    if word in names or _plain(word) in by_plain:
        return word if word in names else by_plain[_plain(word)]
    close = suggestion(_plain(word), list(by_plain)).split('"')[1:2]
    advice = f'; did you mean "{by_plain[close[0]]}"?' if close else ""
    raise AgentError("config_invalid", f'{lack} "{word}"{advice}')


def _typed(value: Any, shape: Any, path: str, is_open: Callable[[object], bool]) -> Any:
    kind = shape.type_name
    if is_open(value) or getattr(shape, "is_document_type", False):
        return value
    if kind == "structure" and isinstance(value, dict):
        lack = f"{path or 'this call'} has no parameter"
        members = {_choose(key, shape.members, lack): item for key, item in value.items()}
        for name in shape.required_members:
            if name not in members and not shape.members[name].metadata.get("idempotencyToken"):
                raise AgentError("config_invalid", f'{path or "this call"} needs "{name}"')
        return {k: _typed(item, shape.members[k], f"{path}.{k}".lstrip("."), is_open) for k, item in members.items()}
    if kind == "map" and isinstance(value, dict):
        return {key: _typed(item, shape.value, f"{path}.{key}", is_open) for key, item in value.items()}
    if kind == "list" and isinstance(value, list):
        return [_typed(item, shape.member, f"{path}[{number}]", is_open) for number, item in enumerate(value)]
    try:
        return _scalar(value, kind)
    except (ValueError, KeyError):
        wanted = {"structure": "a mapping", "map": "a mapping", "list": "a list", "string": "text", "blob": "text"}
        raise AgentError("config_invalid", f"{path} must be {wanted.get(kind, f'of the type {kind}')}") from None


def _scalar(value: Any, kind: str) -> Any:
    """A tag's value may look like a number, and a looked-up number is text."""
    if isinstance(value, (dict, list)) or value is None or kind in ("structure", "map", "list"):
        raise ValueError
    text = str(value).lower() if isinstance(value, bool) else str(value)
    parsers: dict[str, Callable[[str], Any]] = {
        **dict.fromkeys(("integer", "long"), int),
        **dict.fromkeys(("float", "double"), float),
        "boolean": lambda word: _WORDS[word.lower()],
        "timestamp": lambda _: value,
    }
    return parsers.get(kind, str)(text)


def _sensitive(value: Any, shape: Any) -> Iterator[Any]:
    if shape.name == "Parameter" and isinstance(value, dict) and value.get("Type") in ("String", "StringList"):
        return  # SSM's model calls every value sensitive
    if shape.metadata.get("sensitive"):
        yield value
    elif shape.type_name == "structure" and isinstance(value, dict):
        for name in shape.members.keys() & value.keys():
            if _UNMARKED_SECRET.search(name) and isinstance(value[name], str):
                yield value[name]
            else:
                yield from _sensitive(value[name], shape.members[name])
    elif shape.type_name == "list" and isinstance(value, list):
        for item in value:
            yield from _sensitive(item, shape.member)
    elif shape.type_name == "map" and isinstance(value, dict):
        for item in value.values():
            yield from _sensitive(item, shape.value)
