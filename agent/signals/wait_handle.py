"""A wait condition's presigned URL."""

from __future__ import annotations

import json
import os

from agent.aws import http
from agent.aws.imds import is_disabled
from agent.aws.routes import signal_route
from agent.deadline import Deadline
from agent.errors import AgentError
from agent.promise.delivery import Answer
from agent.promise.record import DELIVERED, NOT_NEEDED
from agent.signals.listener import IMDS_GLANCE_SECONDS, Listener
from agent.terminal import printable, shorten


class WaitHandle(Listener):
    target = "wait_handle"

    def send(self, deadline: Deadline) -> Answer:
        record = self.run.record
        if why := self.why_withhold_success(deadline):
            return Answer(NOT_NEEDED, why)
        status, reason = "SUCCESS", "bootstrap-agent succeeded"
        if record.reason:
            step = f'step "{record.reason.step}": ' if record.reason.step else ""
            status, reason = (
                "FAILURE",
                shorten(" ".join(printable(step + record.reason.message).split()), 255),
            )
        unique_id = self._unique_id(deadline)
        message = {"Status": status, "Reason": reason, "UniqueId": unique_id, "Data": unique_id}
        if not self.put(message, deadline):
            return Answer(NOT_NEEDED, "the handle has expired, so its stack is no longer waiting")
        return Answer(DELIVERED, status)

    def put(self, message: dict[str, str], deadline: Deadline) -> bool:
        return put_signal(self.listening.wait_handle, message, deadline)

    def _unique_id(self, deadline: Deadline) -> str:
        """The handle needs no IMDS, so it is told even when IMDS never answered."""
        record = self.run.record
        if not (record.instance_id or record.firmware_id or is_disabled()):
            try:
                return self.discovery.instance_id(deadline.at_most(IMDS_GLANCE_SECONDS))
            except AgentError:
                pass
        return record.instance_id or record.firmware_id or os.uname().nodename


def put_signal(url: str, message: dict[str, str], deadline: Deadline) -> bool:
    """One attempt; false if the URL has expired. There is no Content-Type, as the signature covers its absence."""
    body = json.dumps(message).encode()
    with (
        signal_route("wait_handle") as variables,
        http.request("PUT", url, deadline, body=body, variables=variables) as response,
    ):
        reply = http.read_body(response, deadline, 65536)
    if response.status_code in (400, 403) and b"expired" in reply.lower():
        return False
    if response.status_code // 100 != 2:
        raise http.status_error(response.status_code, "the wait handle")
    return True
