"""STS, whose GetCallerIdentity needs no permission."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .replies import result
from .request import Request
from .server import Reply

if TYPE_CHECKING:
    from .simulator import SimulatedAws


def get_caller_identity(aws: SimulatedAws, request: Request) -> Reply:
    return result(request, {"Arn": request.caller, "Account": aws.instance.account, "UserId": "SIMULATED"})
