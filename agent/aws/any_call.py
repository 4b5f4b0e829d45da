"""Makes any AWS call that a step names, with its retries, its pages or its waiter."""

from __future__ import annotations

import base64
import contextlib
import datetime
import math
from collections.abc import Collection
from typing import Any, Callable

import botocore.exceptions
import botocore.paginate

from agent.aws import http, sockets
from agent.aws.connection import OUTAGE_SECONDS, Aws
from agent.aws.operations import Operation
from agent.aws.refusals import translated
from agent.deadline import Deadline
from agent.errors import AgentError, Throttled, Transient
from agent.retry import retry

LARGEST_BODY = 1 << 20
BLOCK_BYTES = 1 << 16
FIRST_POLL_SECONDS = 1.0
LONGEST_POLL_SECONDS = 5
REPLY_SECONDS = 60  # This is botocore's own default.
SETTLING_SECONDS = 60  # EC2 may take this long to know of a new resource.


class Caller:
    """Calls one operation, in one region, under one deadline."""

    def __init__(
        self,
        aws: Aws,
        operation: Operation,
        deadline: Deadline,
        region: str,
        *,
        may_repeat: bool,
        expected: Collection[str] = (),
    ) -> None:
        """An error code that is in `expected` counts as an answer, so the call is not retried for it."""
        self._aws = aws
        self._operation = operation
        self._deadline = deadline
        self._region = region
        self._may_repeat = may_repeat
        self._expected = expected
        self._settling = deadline.at_most(SETTLING_SECONDS)

    def all_pages(self, request: dict[str, Any]) -> Any:
        """Return every page as one reply. As in the CLI, a request that names a page or a limit gets that one page."""
        paging = self._operation.paging()
        if not paging or _does_its_own_paging(request, paging):
            return as_data(self._call_until_settled(**request))

        paginator_class: Any = botocore.paginate.Paginator
        with translated(str(self._operation)):
            paginator = paginator_class(self._call_until_settled, paging, self._operation.model)
            pages = paginator.paginate(**request)
            return as_data(pages.build_full_result())

    def wait_until(self, name: str, request: dict[str, Any], show_progress: Callable[[str], None]) -> Any:
        """Poll until the named waiter is satisfied. The deadline bounds this, not the waiter's own number of tries."""
        waiter = self._operation.waiter(name)
        pause = FIRST_POLL_SECONDS
        while True:
            reply, error = self._reply_or_error(request)
            acceptor = _matching_acceptor(waiter, reply)
            if acceptor is None:
                if error and not self._may_be_too_new(error):
                    raise error
            elif acceptor.state == "success":
                return {} if error else as_data(reply)
            elif acceptor.state == "failure":
                raise AgentError("step_failed", f"{name} can no longer come true. {acceptor.explanation}")

            show_progress(f"waiting for {name}")
            pause = min(pause, waiter.delay, LONGEST_POLL_SECONDS)
            self._deadline.sleep(pause)
            pause *= 2
            if self._deadline.stopped():
                raise AgentError("timeout", f"{name} has not come true", "look at the resource, or raise the timeout")

    def call(self, /, **request: Any) -> Any:
        """Get one reply, retrying for as long as a repeat can do no harm."""
        self._aws.await_role(self._deadline)
        return retry(lambda: self._attempt(request), self._deadline.at_most(OUTAGE_SECONDS))

    def _attempt(self, request: dict[str, Any]) -> Any:
        try:
            return self._send(request)
        except Transient as error:
            if error.answer in self._expected:
                raise AgentError(error.code, error.message, answer=error.answer) from error
            if self._may_repeat or not _may_have_arrived(error):
                raise
            hint = "if it is safe to make twice, add idempotent: true"
            raise AgentError("reply_lost", f"{error.message}; it may have taken effect", hint) from error

    def _send(self, request: dict[str, Any]) -> dict[str, Any]:
        seconds = self._reply_seconds(request)
        with self._client() as client:
            reply = self._aws.send(client, self._operation.method, request, self._deadline, seconds)
            with translated(str(self._operation)), sockets.within(self._deadline.at_most(seconds)):
                return _with_streams_read(reply)

    def _reply_or_error(self, request: dict[str, Any]) -> tuple[Any, AgentError | None]:
        """A waiter may be waiting for an error, so AWS's error reply is returned like any other."""
        try:
            return self.call(**request), None
        except AgentError as error:
            client_error = _client_error_behind(error)
            if client_error is None:
                raise
            return client_error.response, error

    def _client(self) -> contextlib.AbstractContextManager[Any]:
        """A kept connection may be dead, as after an address is attached. A call with one chance gets a new one."""
        clients = self._aws.clients(for_steps=True)
        if self._may_repeat:
            return contextlib.nullcontext(clients.get(self._operation.service, self._region))
        return contextlib.closing(clients.unshared(self._operation.service, self._region))

    def _reply_seconds(self, request: dict[str, Any]) -> float:
        """A call that does work, such as lambda.Invoke, has all of the step's time. Others keep some for a retry."""
        if not self._operation.is_safe_to_repeat(request):
            return math.inf
        half_of_the_rest = self._deadline.remaining() / 2
        return max(http.READ_SECONDS, min(REPLY_SECONDS, half_of_the_rest))

    def _call_until_settled(self, /, **request: Any) -> Any:
        """Like `call`, but also retry while EC2 may not yet know of a new resource."""

        def attempt() -> Any:
            try:
                return self.call(**request)
            except AgentError as error:
                if self._may_be_too_new(error):
                    raise Transient(error.code, error.message, error.hint, answer=error.answer) from error
                raise

        return retry(attempt, self._settling)

    def _may_be_too_new(self, error: AgentError) -> bool:
        """EC2 is eventually consistent: for a while it may not know this instance, or what a step has just made."""
        if self._operation.service != "ec2":
            return False
        if error.answer in self._expected or self._settling.stopped():
            return False
        return error.answer.endswith(".NotFound") or error.answer == "InvalidInstanceID"


def as_data(value: Any) -> Any:
    """Turn a reply into the JSON data that the AWS CLI would print."""
    if isinstance(value, dict):
        return {key: as_data(item) for key, item in value.items() if key != "ResponseMetadata"}
    if isinstance(value, list):
        return [as_data(item) for item in value]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, datetime.datetime):
        return value.isoformat()
    return value


def _does_its_own_paging(request: dict[str, Any], paging: dict[str, Any]) -> bool:
    tokens = paging["input_token"]
    if isinstance(tokens, str):
        tokens = [tokens]
    names_a_page = any(token in request for token in tokens)
    return names_a_page or paging.get("limit_key") in request


def _matching_acceptor(waiter: Any, reply: Any) -> Any:
    for acceptor in waiter.acceptors:
        if acceptor.matcher_func(reply):
            return acceptor
    return None


def _with_streams_read(reply: dict[str, Any]) -> dict[str, Any]:
    fields = dict(reply)
    for key, value in reply.items():
        if hasattr(value, "read"):
            fields[key] = _read_stream(value)
    return fields


def _read_stream(stream: Any) -> str:
    data = bytearray()
    while block := stream.read(BLOCK_BYTES):
        data += block
        if len(data) > LARGEST_BODY:
            raise AgentError("step_failed", "the reply's body is over 1 MiB", "use a fetch step")
    return data.decode("utf-8", "surrogateescape")


def _client_error_behind(error: AgentError) -> Any:
    """Return botocore's exception for AWS's error reply, or None if AWS did not reply."""
    for cause in http.causes(error):
        if isinstance(cause, botocore.exceptions.ClientError):
            return cause
    return None


def _may_have_arrived(error: Transient) -> bool:
    """Tell whether AWS may have acted on the request, though the call failed."""
    client_error = _client_error_behind(error)
    if client_error is not None:
        status = client_error.response["ResponseMetadata"]["HTTPStatusCode"]
        return status >= 500 and not isinstance(error, Throttled)

    return error.code == "unreachable" and not http.never_connected(error)
