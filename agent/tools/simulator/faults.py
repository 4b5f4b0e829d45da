"""Injected faults: which calls they hit, and the errors that they answer with."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Callable

from .policy import not_authorized
from .replies import AwsError, invalid, standard_error
from .request import Request
from .server import Reply
from .timeline import Call

KINDS = (
    "error",
    "throttle",
    "deny",
    "absent",
    "unauthorized",
    "reset",
    "hang",
    "slow",
    "lose_reply",
    "short_body",
    "drip",
    "drip_body",
)


@dataclass(eq=False)
class Fault:
    """A fault skips `after` matching calls, then hits `times` of them, or all for `seconds`, or all for ever."""

    kind: str
    service: str  # The service and the action are globs.
    action: str = "*"
    times: int | None = None
    seconds: float | None = None
    after: int = 0
    delay: float = 1.0  # These seconds pass before a "slow" reply, or between the bytes of one that drips.
    when: Callable[[Call], object] | None = None  # Only the calls for which this is true match.
    hits: int = field(default=0, init=False)
    injected: float = field(default=0.0, init=False)
    _match_count: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise ValueError(f"unknown kind of fault {self.kind!r}: choose from {', '.join(KINDS)}")

    def take(self, call: Call) -> bool:
        """Count the call if it matches, and return whether this fault hits it."""
        if not self._matches(call):
            return False
        self._match_count += 1
        if self._match_count <= self.after or self._is_over():
            return False
        self.hits += 1
        return True

    def spoil_delivery(self, reply: Reply) -> None:
        """Change how the reply is sent, if this is a fault of the connection."""
        if self.kind == "lose_reply":
            reply.delivery = "reset"
        elif self.kind == "short_body":
            reply.delivery = "short"
        elif self.kind == "drip":
            reply.delivery = "drip"
            reply.drip_seconds = self.delay
        elif self.kind == "drip_body":
            reply.delivery = "drip_body"
            reply.drip_seconds = self.delay

    def _matches(self, call: Call) -> bool:
        if not fnmatchcase(call.service, self.service) or not fnmatchcase(call.action, self.action):
            return False
        # A request for a token carries no token that could be refused, so it is hit only when it is named.
        is_unnamed_token_request = call.action == "token" and self.action != "token"
        if self.kind == "unauthorized" and is_unnamed_token_request:
            return False
        return self.when is None or bool(self.when(call))

    def _is_over(self) -> bool:
        if self.times is not None and self.hits >= self.times:
            return True
        return self.seconds is not None and time.monotonic() >= self.injected + self.seconds


def raise_injected(request: Request) -> None:
    """Raise the error that the call's fault stands for, if it is of that sort."""
    call = request.call
    if call.fault == "error":
        raise standard_error(request, "error", "We encountered an internal error. Please try again.")
    if call.fault == "throttle":
        message = "Please reduce your request rate." if request.protocol == "s3" else "Rate exceeded"
        raise standard_error(request, "throttle", message)
    if call.fault == "deny":
        raise not_authorized(request, f"{call.service}:{call.action}", "*")
    if call.fault == "unauthorized":
        raise AwsError(401, "Unauthorized", "The token is not valid")
    if call.fault == "absent":
        if request.protocol == "imds":
            raise AwsError(404, "NotFound", "")
        if request.protocol == "s3":
            raise AwsError(404, "NoSuchKey", "The specified key does not exist.")
        # The other services have no 404. Their handlers hide tags, group members, parameters and secrets themselves.
        if request.protocol.startswith("query") and call.action != "DescribeAutoScalingInstances":
            raise invalid(request, "The resource does not exist")
