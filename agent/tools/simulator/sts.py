"""STS's API, whose GetCallerIdentity needs no permission."""

from __future__ import annotations

from .account import Account
from .replies import result
from .request import Request
from .server import Reply


def get_caller_identity(aws: Account, request: Request) -> Reply:
    return result(request, {"Arn": request.caller, "Account": aws.instance.account, "UserId": "SIMULATED"})
