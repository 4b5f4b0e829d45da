"""Makes any call: again while that is safe, page after page, or until a waiter is satisfied."""

from __future__ import annotations

import base64
import datetime
from collections.abc import Iterator
from typing import Any, Callable

import botocore.exceptions
import botocore.paginate
import urllib3

from agent.aws import sockets
from agent.aws.connection import OUTAGE_SECONDS, Aws
from agent.aws.operations import Operation
from agent.aws.refusals import translated
from agent.deadline import Deadline
from agent.errors import AgentError, Throttled, Transient
from agent.retry import retry

LARGEST_BODY = 1 << 20
LONGEST_POLL = 5


class Caller:
    def __init__(self, aws: Aws, operation: Operation, deadline: Deadline, region: str, *, may_repeat: bool) -> None:
        self._aws, self._operation, self._deadline = aws, operation, deadline
        self._region, self._may_repeat = region, may_repeat

    def all_pages(self, request: dict[str, Any]) -> Any:
        """As in the CLI, a request that names its own page or limit gets that one page."""
        paging = self._operation.paging()
        starts = paging["input_token"] if paging else []
        own = {*([starts] if isinstance(starts, str) else starts), paging and paging.get("limit_key")} & set(request)
        if own or not paging:
            return as_data(self.once(**request))
        paginator: Any = botocore.paginate.Paginator
        with translated(str(self._operation)):
            return as_data(paginator(self.once, paging, self._operation.model).paginate(**request).build_full_result())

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
            if error and not acceptor:
                raise error
            show(f"waiting for {name}")
            self._deadline.sleep(pause := min(2 * pause, waiter.delay, LONGEST_POLL))
            if self._deadline.stopped():
                raise AgentError("timeout", f"{name} has not come true", "look at the resource, or raise the timeout")

    def once(self, /, **request: Any) -> Any:
        operation, bound = self._operation, self._deadline.at_most(OUTAGE_SECONDS)

        def attempt() -> Any:
            try:
                reply = self._aws.call(
                    operation.service, operation.method, bound, region=self._region, parameters=request
                )
                with translated(str(operation)), sockets.within(bound):
                    return {key: _read(value) for key, value in reply.items()}
            except Transient as error:
                if self._may_repeat or not _may_have_arrived(error):
                    raise
                hint = "if it is safe to make twice, add idempotent: true"
                raise AgentError("reply_lost", f"{error.message}; it may have taken effect", hint) from error

        self._aws.await_role(self._deadline)
        return retry(attempt, bound)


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
    never_connected = any(isinstance(cause, urllib3.exceptions.NewConnectionError) for cause in _causes(error))
    return error.code == "unreachable" and not never_connected
