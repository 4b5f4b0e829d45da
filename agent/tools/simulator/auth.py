"""Who is calling: Signature Version 4, and the instance identity that cfn-signal sends."""

from __future__ import annotations

import base64
import calendar
import hashlib
import hmac
import json
import math
import re
import time
from typing import TYPE_CHECKING
from urllib.parse import parse_qsl, quote, unquote

from .instance import Keys, sign_document
from .replies import denied, standard_error
from .request import Request
from .server import HttpRequest

if TYPE_CHECKING:
    from .simulator import SimulatedAws

USER_KEYS = Keys("SIMULATEDUSER0000000", "simulated-secret-key-of-a-laptop-user", None, math.inf)
_MAX_SKEW = 15 * 60


def claimed(request: Request) -> str:
    """The kind of caller that the request says it comes from."""
    header = request.http.headers.get("authorization", "")
    if request.call.service in ("imds", "wait_handle"):
        return "none"
    if header.startswith("CFN_V1 "):
        return "identity"
    if header or "X-Amz-Signature=" in request.http.query:
        return "user" if USER_KEYS.access_key in header + request.http.query else "role"
    return "none"


def authenticate(aws: SimulatedAws, request: Request) -> None:
    if request.call.auth == "identity" and request.call.service == "cloudformation":
        _check_identity(request)
    elif request.call.auth != "none":
        _check_sigv4(aws, request)
    elif request.protocol not in ("imds", "s3"):
        raise standard_error(request, "unsigned", "Request is missing Authentication Token")


def _check_identity(request: Request) -> None:
    encoded, _, signature = request.http.headers["authorization"].removeprefix("CFN_V1 ").partition(":")
    try:
        document = base64.b64decode(encoded, validate=True)
    except ValueError:
        document = b""
    if not document or signature.encode() != sign_document(document).replace(b"\n", b""):
        raise denied(request, "The instance identity could not be verified")  # a guess
    request.caller = json.loads(document)["instanceId"]


def _check_sigv4(aws: SimulatedAws, request: Request) -> None:
    http, service, instance = request.http, request.call.service, aws.instance
    fields = _signing_fields(http)
    try:
        access_key, scope = fields["Credential"].split("/", 1)
        _, region, signed_service, _ = scope.split("/")
        age = time.time() + aws.clock_offset - calendar.timegm(time.strptime(fields["Date"], "%Y%m%dT%H%M%SZ"))
        lifetime = int(fields.get("Expires", _MAX_SKEW))
    except (KeyError, ValueError):
        raise standard_error(request, "bad_signature", "The authorization is malformed") from None

    keys = next((keys for keys in (USER_KEYS, *instance.keys) if keys.access_key == access_key), None)
    if keys is None or keys.token != fields.get("Security-Token"):
        raise standard_error(request, "unknown_key", "The security token included in the request is invalid.")
    if keys.expires <= time.time():
        raise standard_error(request, "expired", "The security token included in the request is expired")
    if "Expires" in fields and age > lifetime:
        raise denied(request, "Request has expired")
    if not -_MAX_SKEW <= age <= lifetime:
        raise standard_error(request, "skewed", "Signature expired: the request time is too far from now.")
    if signed_service != service or fields.get("Signature") != _signature(http, fields, scope, keys):
        raise standard_error(request, "bad_signature", "The request signature we calculated does not match.")
    # S3 checks the region against the bucket's. STS also has a global endpoint, signed for us-east-1.
    if region != instance.region and service != "s3" and (service, region) != ("sts", "us-east-1"):
        raise standard_error(request, "bad_signature", "Credential should be scoped to a valid region.")

    request.region = region
    if keys is USER_KEYS:
        request.caller = instance.arn("iam", "user/laptop")
    else:
        request.caller = instance.arn("sts", f"assumed-role/{instance.role}/{instance.id}")


def _signing_fields(http: HttpRequest) -> dict[str, str]:
    """From the headers, or else from the query of a presigned URL."""
    if "authorization" not in http.headers:
        return {name.removeprefix("X-Amz-"): value for name, value in parse_qsl(http.query)}
    fields = dict(re.findall(r"(Credential|SignedHeaders|Signature)=([^,\s]+)", http.headers["authorization"]))
    for name in ("Date", "Security-Token"):
        if value := http.headers.get(f"x-amz-{name.lower()}"):
            fields[name] = value
    return fields


def _signature(http: HttpRequest, fields: dict[str, str], scope: str, keys: Keys) -> str:
    names = fields.get("SignedHeaders", "host")
    query = sorted(
        (quote(name, safe=""), quote(value, safe=""))
        for name, value in parse_qsl(http.query, keep_blank_values=True)
        if name != "X-Amz-Signature"
    )
    payload = "UNSIGNED-PAYLOAD" if "Expires" in fields else hashlib.sha256(http.body).hexdigest()
    canonical = [
        http.method,
        quote(unquote(http.path)),
        "&".join(f"{name}={value}" for name, value in query),
        "".join(f"{name}:{' '.join(http.headers.get(name, '').split())}\n" for name in names.split(";")),
        names,
        http.headers.get("x-amz-content-sha256", payload),
    ]
    digest = hashlib.sha256("\n".join(canonical).encode()).hexdigest()
    key = f"AWS4{keys.secret_key}".encode()
    for part in (*scope.split("/"), f"AWS4-HMAC-SHA256\n{fields['Date']}\n{scope}\n{digest}"):
        key = hmac.digest(key, part.encode(), "sha256")
    return key.hex()
