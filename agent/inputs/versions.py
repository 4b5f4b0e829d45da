"""Reads the current version of an input, at the price of one small call."""

from __future__ import annotations

import hashlib

from agent.aws import http, parameters, s3
from agent.aws.connection import Aws
from agent.aws.s3_names import Location, Object
from agent.deadline import Deadline
from agent.errors import AgentError, Missing
from agent.inputs.survey import ABSENT, OBJECT, PARAMETER, PREFIX, SECRET, Input
from agent.retry import retry

LARGEST_HASHED = 4 * 1024 * 1024
WEB_SECONDS = 20
WEB_SECONDS_ON_INSTANCE = 4  # On an instance, `run` may be waiting to exit.


def version_of(source: Input, aws: Aws, deadline: Deadline) -> str:
    """Return the same version that a run notes when it reads the input."""
    try:
        return _read_version(source, aws, deadline)
    except AgentError as error:
        if is_absent(source, error, aws, deadline):
            return ABSENT
        raise


def is_absent(source: Input, error: AgentError, aws: Aws, deadline: Deadline) -> bool:
    may_be_absent = source.optional or isinstance(error, Missing)
    return may_be_absent and s3.is_absent(aws, source.name, error, deadline)


def _read_version(source: Input, aws: Aws, deadline: Deadline) -> str:
    if source.kind == PARAMETER:
        return parameters.parameter_version(aws, source.name, deadline)
    if source.kind == SECRET:
        return parameters.secret_version(aws, source.name, deadline)
    if source.kind == OBJECT:
        return s3.object_version(aws, Object.parse(source.name), deadline)
    if source.kind == PREFIX:
        objects = s3.list_objects(aws, Location.parse(source.name), deadline)
        return s3.listing_version(objects) if objects else ABSENT

    seconds = WEB_SECONDS_ON_INSTANCE if aws.on_instance else WEB_SECONDS
    web_deadline = deadline.at_most(seconds)
    return retry(lambda: _web_version(source, web_deadline), web_deadline, quiet=True)


def _web_version(source: Input, deadline: Deadline) -> str:
    """A presigned URL allows no HEAD. So this is a GET, which is dropped once its headers give a version."""
    with http.get(source.name, deadline) as response:
        version = http.version_of(response)
        if version:
            return version

        if http.content_length(response) <= LARGEST_HASHED:
            body = http.read_body(response, deadline, LARGEST_HASHED)
            if len(body) <= LARGEST_HASHED:
                return hashlib.sha256(body).hexdigest()

    problem = f"{source.key} is over 4 MiB, and its server gives no ETag or Last-Modified"
    raise AgentError("input_unknown", problem, "pin it with sha256")
