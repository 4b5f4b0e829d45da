"""Wait handles: presigned S3 URLs whose objects CloudFormation reads."""

from __future__ import annotations

from typing import Any

from .account import Account
from .replies import denied, standard_error
from .request import Request
from .server import Reply

_SIGNAL_FIELDS = ("Status", "Reason", "UniqueId", "Data")
_MOST_DATA_BYTES = 4096


def signal(aws: Account, request: Request) -> Reply:
    handles = aws.wait_handles
    http = request.http
    target = f"{http.path}?{http.query}"
    if handles.expired.get(target):
        raise denied(request, "Request has expired")  # A guess.

    was_issued = target in handles.expired
    # The URL is signed for a PUT that has no content type.
    is_as_signed = http.method == "PUT" and not http.headers.get("content-type")
    if not was_issued or not is_as_signed:
        raise standard_error(request, "bad_signature", "The request signature we calculated does not match.")

    # A guess: S3 stores any body, so a signal that CloudFormation cannot use still gets its 200.
    body = request.params
    if not _is_well_formed(body):
        aws.timeline.note("wait_handle", "ignored a malformed signal")
        return Reply()

    sender = (target, body["UniqueId"])
    if sender not in handles.senders:
        handles.senders.add(sender)
        handles.signals.append(body)
        aws.timeline.note("wait_handle", f"{body['Status']}: {body['Reason']}")
    return Reply()


def _is_well_formed(body: dict[str, Any]) -> bool:
    if not all(isinstance(body.get(name), str) for name in _SIGNAL_FIELDS):
        return False
    return body["Status"] in ("SUCCESS", "FAILURE") and len(body["Data"].encode()) <= _MOST_DATA_BYTES
