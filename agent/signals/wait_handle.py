"""Sends the verdict to a wait condition's presigned URL."""

from __future__ import annotations

import contextlib
import json
import os
from http import HTTPStatus

from agent.aws import http
from agent.aws.imds import is_disabled
from agent.aws.routes import signal_route
from agent.deadline import Deadline
from agent.errors import AgentError
from agent.promise.delivery import Answer
from agent.promise.record import DELIVERED, NOT_NEEDED, Reason
from agent.signals.handover import StackListener
from agent.signals.listener import IMDS_GLANCE_SECONDS
from agent.terminal import printable, shorten

_LONGEST_REASON = 255
_MOST_REPLY_BYTES = 64 << 10


class WaitHandle(StackListener):
    target = "wait_handle"

    def send(self, deadline: Deadline) -> Answer:
        why_withheld = self.why_withhold_success(deadline)
        if why_withheld:
            return Answer(NOT_NEEDED, why_withheld)

        handed_over = self.hand_over(deadline)
        if handed_over:
            return handed_over

        failure = self.run.record.reason
        if failure:
            status = "FAILURE"
            reason = _in_one_line(failure)
        else:
            status = "SUCCESS"
            reason = "bootstrap-agent succeeded"

        unique_id = self._unique_id(deadline)
        message = {"Status": status, "Reason": reason, "UniqueId": unique_id, "Data": unique_id}
        was_accepted = self.put(message, deadline)
        if not was_accepted:
            return Answer(NOT_NEEDED, "the handle has expired, so its stack is no longer waiting")
        return Answer(DELIVERED, status)

    def put(self, message: dict[str, str], deadline: Deadline) -> bool:
        return put_signal(self.listening.wait_handle, message, deadline)

    def _unique_id(self, deadline: Deadline) -> str:
        """The handle needs no IMDS, so it is told even if IMDS never answered: the host's name will do then."""
        known_id = self.run.record.instance_id or self.run.record.firmware_id
        if known_id:
            return known_id

        if not is_disabled():
            with contextlib.suppress(AgentError):
                return self.discovery.instance_id(deadline.at_most(IMDS_GLANCE_SECONDS))
        return os.uname().nodename


def put_signal(url: str, message: dict[str, str], deadline: Deadline) -> bool:
    """Make one attempt, and return False if the URL has expired."""
    body = json.dumps(message).encode()
    # There is no Content-Type, as the URL's signature covers its absence.
    with (
        signal_route("wait_handle") as variables,
        http.request("PUT", url, deadline, body=body, variables=variables) as response,
    ):
        reply = http.read_body(response, deadline, _MOST_REPLY_BYTES)

    status = response.status_code
    if HTTPStatus.OK <= status < HTTPStatus.MULTIPLE_CHOICES:
        return True
    if status in (HTTPStatus.BAD_REQUEST, HTTPStatus.FORBIDDEN) and b"expired" in reply.lower():
        return False
    raise http.status_error(status, "the wait handle")


def _in_one_line(reason: Reason) -> str:
    text = reason.message
    if reason.step:
        text = f'step "{reason.step}": {text}'
    line = " ".join(printable(text).split())
    return shorten(line, _LONGEST_REASON)
