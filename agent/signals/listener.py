"""What every listener is given, and what it gives back."""

from __future__ import annotations

import time
from typing import ClassVar, NamedTuple

from agent.aws.connection import Aws
from agent.aws.imds import is_disabled
from agent.deadline import Deadline
from agent.errors import AgentError, Transient
from agent.signals.discovery import Discovery
from agent.state.ledger import Ledger
from agent.state.record import NOT_NEEDED, PENDING, SUCCEEDED, UNKNOWN

DELIVERY_SECONDS = 3600
# Tags, group membership and a role's credentials can all be this late.
LOOK_AGAIN_SECONDS = 60
# How long a run waits to learn whether anyone listens, when the API that would say does not answer.
SEARCH_SECONDS = 15


class Answer(NamedTuple):
    state: str
    detail: str = ""
    retry_for: float = 0  # keep trying until this long after the first attempt
    refused: bool = False  # the listener is there and said no, so waiting for it helps no one


def nobody(detail: str) -> Answer:
    return Answer(NOT_NEEDED, detail, LOOK_AGAIN_SECONDS)


class Listener:
    """`send` makes one attempt. A Transient or a Denied that escapes it is retried for the whole hour."""

    target: ClassVar[str]

    def __init__(self, ledger: Ledger, aws: Aws, discovery: Discovery) -> None:
        self.ledger, self.aws, self.discovery = ledger, aws, discovery
        self.layout, self.listening = ledger.layout, ledger.request.listening
        self.succeeded = ledger.record.state == SUCCEEDED
        self._first_asked: dict[str, float] = {}

    def send(self, deadline: Deadline) -> Answer:
        raise NotImplementedError

    def seconds_since(self, event: str) -> float:
        """The time since this was first asked about that event."""
        return time.monotonic() - self._first_asked.setdefault(event, time.monotonic())

    def cannot_look(self, error: AgentError, fixes: str) -> Answer:
        if error.code == "imds_unreachable":  # no permission or flag would help
            fixes = error.hint or fixes
        detail = f"cannot tell whether one is waiting ({error.message}). To fix: {fixes}"
        if not isinstance(error, Transient):
            return Answer(UNKNOWN, detail, 0 if is_disabled() else LOOK_AGAIN_SECONDS)
        searching = self.seconds_since("search") < SEARCH_SECONDS and error.code != "imds_unreachable"
        return (
            Answer(PENDING, error.message, DELIVERY_SECONDS) if searching else Answer(UNKNOWN, detail, DELIVERY_SECONDS)
        )
