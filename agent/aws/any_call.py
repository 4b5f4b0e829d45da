"""Makes any call: again while that is safe, page after page, or until a waiter is satisfied."""

from __future__ import annotations

import base64
import contextlib
import datetime
import math
from collections.abc import Collection, Iterator
from typing import Any, Callable

import botocore.exceptions
import botocore.paginate
import urllib3

from agent.aws import http, sockets
from agent.aws.connection import OUTAGE_SECONDS, Aws
from agent.aws.operations import Operation
from agent.aws.refusals import translated
from agent.deadline import Deadline
from agent.errors import AgentError, Throttled, Transient
from agent.retry import retry

LARGEST_BODY = 1 << 20
LONGEST_POLL = 5
REPLY_SECONDS = 60  # botocore's own default
SETTLING_SECONDS = 60  # for EC2 to know of something that is new
_NOT_CONNECTED = (urllib3.exceptions.NewConnectionError, urllib3.exceptions.ConnectTimeoutError)


class Caller:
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
        """An error code that is `expected` is an answer, and is not asked again."""
        self._aws = aws
        self._operation = operation
        self._deadline = deadline
        self._region = region
        self._may_repeat = may_repeat
        self._expected = expected
        self._settling = deadline.at_most(SETTLING_SECONDS)

    def all_pages(self, request: dict[str, Any]) -> Any:
        """As in the CLI, a request that names its own page or limit gets that one page."""
        paging = self._operation.paging()
        starts = paging["input_token"] if paging else []
        own = {*([starts] if isinstance(starts, str) else starts), paging and paging.get("limit_key")} & set(request)
        if own or not paging:
            return as_data(self._once_settled(**request))
        paginator: Any = botocore.paginate.Paginator
        with translated(str(self._operation)):
            pages = paginator(self._once_settled, paging, self._operation.model).paginate(**request)
            return as_data(pages.build_full_result())

    def until(self, name: str, request: dict[str, Any], show: Callable[[str], None]) -> Any:
        """For as long as the deadline allows, and not for the waiter's own number of tries."""
        waiter, pause = self._operation.waiter(name), 0.5
        while True:
            error = None
            try:
                reply = self.once(**request)
            except AgentError as raised:
                if not (refusal := _refusal(raised)):
                    raise
                error, reply = raised, refusal.response
            acceptor = next((one for one in waiter.acceptors if one.matcher_func(reply)), None)
            if acceptor and acceptor.state == "success":
                return as_data({} if error else reply)
            if acceptor and acceptor.state == "failure":
                raise AgentError("step_failed", f"{name} can no longer come true. {acceptor.explanation}")
            if error and not acceptor and not self._may_be_too_new(error):
                raise error
            show(f"waiting for {name}")
            self._deadline.sleep(pause := min(2 * pause, waiter.delay, LONGEST_POLL))
            if self._deadline.stopped():
                raise AgentError("timeout", f"{name} has not come true", "look at the resource, or raise the timeout")

    def once(self, /, **request: Any) -> Any:
        operation = self._operation
        self._aws.await_role(self._deadline)

        def attempt() -> Any:
            seconds = self._reply_seconds(request)
            try:
                with self._client() as client:
                    reply = self._aws.send(client, operation.method, request, self._deadline, seconds)
                    with translated(str(operation)), sockets.within(self._deadline.at_most(seconds)):
                        return {key: _read(value) for key, value in reply.items()}
            except Transient as error:
                if error.answer in self._expected:
                    raise AgentError(error.code, error.message, answer=error.answer) from error
                if self._may_repeat or not _may_have_arrived(error):
                    raise
                hint = "if it is safe to make twice, add idempotent: true"
                raise AgentError("reply_lost", f"{error.message}; it may have taken effect", hint) from error

        return retry(attempt, self._deadline.at_most(OUTAGE_SECONDS))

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
        return max(http.READ_SECONDS, min(REPLY_SECONDS, self._deadline.remaining() / 2))

    def _once_settled(self, /, **request: Any) -> Any:
        def attempt() -> Any:
            try:
                return self.once(**request)
            except AgentError as error:
                if self._may_be_too_new(error):
                    raise Transient(error.code, error.message, error.hint, answer=error.answer) from error
                raise

        return retry(attempt, self._settling)

    def _may_be_too_new(self, error: AgentError) -> bool:
        """EC2 is eventually consistent: for a while it may not know this instance, or what a step has just made."""
        is_unknown = error.answer.endswith(".NotFound") or error.answer == "InvalidInstanceID"
        is_expected = error.answer in self._expected
        return self._operation.service == "ec2" and is_unknown and not is_expected and not self._settling.stopped()


def as_data(value: Any) -> Any:
    """As the CLI would print it."""
    if isinstance(value, dict):
        return {key: as_data(item) for key, item in value.items() if key != "ResponseMetadata"}
    if isinstance(value, list):
        return list(map(as_data, value))
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, datetime.datetime) else value


def _read(value: Any) -> Any:
    if not hasattr(value, "read"):
        return value
    data = bytearray()
    while block := value.read(1 << 16):
        data += block
        if len(data) > LARGEST_BODY:
            raise AgentError("step_failed", "the reply's body is over 1 MiB", "use a fetch step")
    return data.decode("utf-8", "surrogateescape")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _refusal(error: AgentError) -> Any:
    return next((cause for cause in _causes(error) if isinstance(cause, botocore.exceptions.ClientError)), None)


def _may_have_arrived(error: Transient) -> bool:
    if refusal := _refusal(error):
        return not isinstance(error, Throttled) and refusal.response["ResponseMetadata"]["HTTPStatusCode"] >= 500
    never_connected = any(isinstance(cause, _NOT_CONNECTED) for cause in _causes(error))
    return error.code == "unreachable" and not never_connected
