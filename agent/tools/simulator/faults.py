"""Injected faults: which calls they hit, and the errors that they answer with."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Callable

from .policy import not_authorized
from .replies import AwsError, invalid, standard_error
from .request import Request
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
    """Skips `after` matching calls, then hits `times` of them, or all for `seconds`, or all for ever."""

    kind: str
    service: str  # this and the action are globs
    action: str = "*"
    times: int | None = None
    seconds: float | None = None
    after: int = 0
    delay: float = 1.0  # before a "slow" reply, or between the bytes of one that drips
    when: Callable[[Call], object] | None = None  # only the calls for which this is true match
    hits: int = field(default=0, init=False)
    injected: float = field(default=0.0, init=False)
    _matches: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise ValueError(f"unknown kind of fault {self.kind!r}: choose from {', '.join(KINDS)}")

    def strikes(self, call: Call) -> bool:
        if not (fnmatchcase(call.service, self.service) and fnmatchcase(call.action, self.action)):
            return False
        if self.kind == "unauthorized" and call.action == "token" and self.action != "token":
            return False  # a request for a token carries none that could be refused
        if self.when and not self.when(call):
            return False
        self._matches += 1
        spent = self.times is not None and self.hits >= self.times
        over = self.seconds is not None and time.monotonic() >= self.injected + self.seconds
        if self._matches <= self.after or spent or over:
            return False
        self.hits += 1
        return True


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
        # The others have no 404. Tags, group members, parameters and secrets are hidden where they are read.
        if request.protocol.startswith("query") and call.action != "DescribeAutoScalingInstances":
            raise invalid(request, "The resource does not exist")
