"""Results and errors, in the shape that each of AWS's protocols gives them."""

from __future__ import annotations

import json
import time
import uuid
from collections.abc import Mapping
from typing import Any
from xml.sax.saxutils import escape

from .request import Request
from .server import Reply

_JSON_PROTOCOL_TYPE = "application/x-amz-json-1.1"
# Each kind of error has a status and a code in each protocol. CloudFormation's JSON form uses those of "query".
_STANDARD = {
    "error": {
        "imds": (503, "ServiceUnavailable"),
        "s3": (500, "InternalError"),
        "query": (500, "InternalFailure"),
        "ec2": (500, "InternalError"),
        "json": (500, "InternalFailure"),
    },
    "throttle": {
        "imds": (429, "TooManyRequests"),  # A guess.
        "s3": (503, "SlowDown"),
        "query": (400, "Throttling"),
        "ec2": (503, "RequestLimitExceeded"),
        "json": (400, "ThrottlingException"),
    },
    "deny": {
        "imds": (403, "Forbidden"),
        "s3": (403, "AccessDenied"),
        "query": (403, "AccessDenied"),
        "ec2": (403, "UnauthorizedOperation"),
        "json": (400, "AccessDeniedException"),  # A guess.
    },
    "unsigned": {
        "query": (403, "MissingAuthenticationToken"),
        "ec2": (401, "AuthFailure"),
        "json": (400, "MissingAuthenticationTokenException"),
    },
    "unknown_key": {
        "s3": (403, "InvalidAccessKeyId"),
        "query": (403, "InvalidClientTokenId"),
        "ec2": (401, "AuthFailure"),
        "json": (400, "UnrecognizedClientException"),
    },
    "expired": {
        "s3": (400, "ExpiredToken"),
        "query": (403, "ExpiredToken"),
        "ec2": (400, "RequestExpired"),  # Reported.
        "json": (400, "ExpiredTokenException"),
    },
    "bad_signature": {
        "s3": (403, "SignatureDoesNotMatch"),
        "query": (403, "SignatureDoesNotMatch"),
        "ec2": (401, "AuthFailure"),
        "json": (400, "InvalidSignatureException"),
    },
    "skewed": {
        "s3": (403, "RequestTimeTooSkewed"),
        "query": (403, "SignatureDoesNotMatch"),  # Reported.
        "ec2": (400, "RequestExpired"),
        "json": (400, "InvalidSignatureException"),  # Reported.
    },
    "invalid": {
        "s3": (400, "InvalidArgument"),
        "query": (400, "ValidationError"),
        "ec2": (400, "InvalidParameterValue"),
        "json": (400, "ValidationException"),
    },
}


class AwsError(Exception):
    def __init__(self, status: int, code: str, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.headers = headers or {}


def standard_error(request: Request, kind: str, message: str) -> AwsError:
    protocol = request.protocol.removesuffix("-json")
    status, code = _STANDARD[kind][protocol]
    return AwsError(status, code, message)


def invalid(request: Request, message: str) -> AwsError:
    return standard_error(request, "invalid", message)


def denied(request: Request, message: str) -> AwsError:
    request.call.denied = True
    return standard_error(request, "deny", message)


def required(request: Request, name: str, *choices: str) -> str:
    """Return a parameter that must be given, and must be one of the choices if there are any."""
    value: object = request.params.get(name)
    is_allowed = not choices or value in choices
    if isinstance(value, str) and value and is_allowed:
        return value
    raise invalid(request, f"1 validation error detected: Value {value!r} at '{name}' is not valid")


def timestamp(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def result(request: Request, fields: Mapping[str, Any]) -> Reply:
    action = request.call.action
    request_id = str(uuid.uuid4())
    if request.protocol == "json":
        return _json(200, fields, _JSON_PROTOCOL_TYPE)
    if request.protocol == "ec2":
        return xml(200, f"{action}Response", {"requestId": request_id, **fields})
    wrapped = {f"{action}Result": fields, "ResponseMetadata": {"RequestId": request_id}}
    if request.protocol == "query-json":
        return _json(200, {f"{action}Response": wrapped})
    return xml(200, f"{action}Response", wrapped)


def failure(request: Request, error: AwsError) -> Reply:
    status = error.status
    fields = {"Code": error.code, "Message": error.message}
    at_fault = "Sender" if status < 500 else "Receiver"
    query_error = {"Error": {"Type": at_fault, **fields}}

    if request.protocol == "imds":
        # The body is a whole page, so that a client which takes it for a value is caught.
        page = f"<html><body><h1>{status} - {error.code}</h1></body></html>"
        reply = Reply(status, page.encode(), {"Content-Type": "text/html"})
    elif request.protocol == "s3":
        # botocore follows a wrong-region refusal only when the body names the region too.
        reply = xml(status, "Error", {**fields, "Region": error.headers.get("x-amz-bucket-region")})
    elif request.protocol == "json":
        reply = _json(status, {"__type": error.code, "message": error.message}, _JSON_PROTOCOL_TYPE)
    elif request.protocol == "ec2":
        reply = xml(status, "Response", {"Errors": {"Error": fields}})
    elif request.protocol == "query-json":
        reply = _json(status, query_error)
    else:
        reply = xml(status, "ErrorResponse", query_error)
    reply.headers.update(error.headers)
    return reply


def xml(status: int, root: str, fields: Mapping[str, Any]) -> Reply:
    text = '<?xml version="1.0" encoding="UTF-8"?>\n' + _element(root, fields)
    return Reply(status, text.encode(), {"Content-Type": "text/xml"})


def _element(name: str, value: Any) -> str:
    """A list is wrapped in <member>s, as the query protocol has it; a tuple repeats the element."""
    if value is None:
        return ""
    if isinstance(value, tuple):
        return "".join(_element(name, item) for item in value)
    if isinstance(value, list):
        inner = _element("member", tuple(value))
    elif isinstance(value, Mapping):
        inner = "".join(_element(key, item) for key, item in value.items())
    elif isinstance(value, bool):
        inner = json.dumps(value)
    else:
        inner = escape(str(value))
    return f"<{name}>{inner}</{name}>"


def _json(status: int, value: Mapping[str, Any], content_type: str = "application/json") -> Reply:
    return Reply(status, json.dumps(value).encode(), {"Content-Type": content_type})
