"""The current version of an input, at the price of one small call."""

from __future__ import annotations

import hashlib

from agent.aws import http, parameters, s3
from agent.aws.connection import Aws
from agent.aws.s3_names import Location, Object
from agent.deadline import Deadline
from agent.errors import AgentError, Missing
from agent.inputs.survey import ABSENT, OBJECT, PARAMETER, PREFIX, SECRET, Input
from agent.retry import retry

LARGEST_HASHED = 4 << 20
WEB_SECONDS, WEB_SECONDS_ON_INSTANCE = 20, 4  # there, `run` may be waiting to exit


def version_of(source: Input, aws: Aws, deadline: Deadline) -> str:
    """The same that a run notes when it reads the input."""
    try:
        if source.kind == PARAMETER:
            return parameters.parameter_version(aws, source.name, deadline)
        if source.kind == SECRET:
            return parameters.secret_version(aws, source.name, deadline)
        if source.kind == OBJECT:
            return s3.object_version(aws, Object.parse(source.name), deadline)
        if source.kind == PREFIX:
            objects = s3.list_objects(aws, Location.parse(source.name), deadline)
            return s3.listing_version(objects) if objects else ABSENT
        bound = deadline.at_most(WEB_SECONDS_ON_INSTANCE if aws.on_instance else WEB_SECONDS)
        return retry(lambda: _web_version(source, bound), bound, quiet=True)
    except AgentError as error:
        if is_absent(source, error, aws, deadline):
            return ABSENT
        raise


def is_absent(source: Input, error: AgentError, aws: Aws, deadline: Deadline) -> bool:
    may_be_absent = source.optional or isinstance(error, Missing)
    return may_be_absent and s3.is_absent(aws, source.name, error, deadline)


def _web_version(source: Input, deadline: Deadline) -> str:
    """A GET that is dropped after its headers, as a presigned URL allows no HEAD."""
    with http.get(source.name, deadline) as response:
        if version := http.version_of(response):
            return version
        if http.content_length(response) <= LARGEST_HASHED:
            body = http.read_body(response, deadline, LARGEST_HASHED)
            if len(body) <= LARGEST_HASHED:
                return hashlib.sha256(body).hexdigest()
    problem = f"{source.key} is over 4 MiB, and its server gives no ETag or Last-Modified"
    raise AgentError("input_unknown", problem, "pin it with sha256")
