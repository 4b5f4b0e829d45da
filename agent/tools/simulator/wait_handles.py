"""Wait handles: presigned S3 URLs whose objects CloudFormation reads."""

from __future__ import annotations

import os
import time
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlencode

from .instance import Instance
from .replies import denied, standard_error
from .request import WAIT_HANDLE_BUCKET, Request
from .server import Reply

if TYPE_CHECKING:
    from .simulator import SimulatedAws

_LIFETIME = 86399  # reported


class WaitHandles:
    def __init__(self) -> None:
        self.signals: list[dict[str, Any]] = []
        self.expired: dict[str, bool] = {}  # for each path and query that was issued
        self.senders: set[tuple[str, str]] = set()

    def issue(self, instance: Instance, expired: bool) -> str:
        signed = time.gmtime(time.time() - (2 * _LIFETIME if expired else 0))
        scope = f"{time.strftime('%Y%m%d', signed)}/{instance.region}/s3/aws4_request"
        query = {
            "X-Amz-Algorithm": "AWS4-HMAC-SHA256",
            "X-Amz-Date": time.strftime("%Y%m%dT%H%M%SZ", signed),
            "X-Amz-SignedHeaders": "host",
            "X-Amz-Expires": _LIFETIME,
            "X-Amz-Credential": f"SIMULATEDHANDLE00000/{scope}",
            "X-Amz-Signature": os.urandom(32).hex(),
        }
        key = quote(instance.arn("cloudformation", f"stack/web/{os.urandom(8).hex()}/Handle"))
        target = f"/{WAIT_HANDLE_BUCKET}{instance.region}/{key}?{urlencode(query)}"
        self.expired[target] = expired
        return target


def signal(aws: SimulatedAws, request: Request) -> Reply:
    handles, http, body = aws.wait_handles, request.http, request.params
    target = f"{http.path}?{http.query}"
    if handles.expired.get(target):
        raise denied(request, "Request has expired")  # a guess
    if target not in handles.expired or http.method != "PUT" or http.headers.get("content-type"):
        raise standard_error(request, "bad_signature", "The request signature we calculated does not match.")

    # A guess: S3 stores any body, so a signal that CloudFormation cannot use still gets its 200.
    complete = all(isinstance(body.get(key), str) for key in ("Status", "Reason", "UniqueId", "Data"))
    if not complete or body["Status"] not in ("SUCCESS", "FAILURE") or len(body["Data"].encode()) > 4096:
        aws.timeline.note("wait_handle", "ignored a malformed signal")
    elif (target, body["UniqueId"]) not in handles.senders:
        handles.senders.add((target, body["UniqueId"]))
        handles.signals.append(body)
        aws.timeline.note("wait_handle", f"{body['Status']}: {body['Reason']}")
    return Reply()
