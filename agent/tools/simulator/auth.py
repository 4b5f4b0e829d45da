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
from urllib.parse import parse_qsl, quote, unquote

from .account import Account
from .instance import Keys, sign_document
from .replies import denied, standard_error
from .request import Request
from .server import HttpRequest

USER_KEYS = Keys("SIMULATEDUSER0000000", "simulated-secret-key-of-a-laptop-user", None, math.inf)
_MAX_SKEW_SECONDS = 15 * 60


def claimed_caller(request: Request) -> str:
    """Return the kind of caller that the request says it comes from, before anything is verified."""
    if request.call.service in ("imds", "wait_handle"):
        return "none"

    header = request.http.headers.get("authorization", "")
    query = request.http.query
    if header.startswith("CFN_V1 "):
        return "identity"
    if not header and "X-Amz-Signature=" not in query:
        return "none"
    if USER_KEYS.access_key in header + query:
        return "user"
    return "role"


def authenticate(aws: Account, request: Request) -> None:
    if request.call.auth == "identity" and request.call.service == "cloudformation":
        _check_identity(request)
    elif request.call.auth != "none":
        _check_sigv4(aws, request)
    elif request.protocol not in ("imds", "s3"):
        raise standard_error(request, "unsigned", "Request is missing Authentication Token")


def _check_identity(request: Request) -> None:
    credentials = request.http.headers["authorization"].removeprefix("CFN_V1 ")
    encoded, _, signature = credentials.partition(":")
    try:
        document = base64.b64decode(encoded, validate=True)
    except ValueError:
        document = b""

    expected = sign_document(document).replace(b"\n", b"")
    if not document or signature.encode() != expected:
        raise denied(request, "The instance identity could not be verified")  # A guess.
    request.caller = json.loads(document)["instanceId"]


def _check_sigv4(aws: Account, request: Request) -> None:
    fields = _signing_fields(request.http)
    try:
        access_key, scope = fields["Credential"].split("/", 1)
        _, region, signed_service, _ = scope.split("/")
        signed_at = calendar.timegm(time.strptime(fields["Date"], "%Y%m%dT%H%M%SZ"))
        lifetime = int(fields.get("Expires", _MAX_SKEW_SECONDS))
    except (KeyError, ValueError):
        raise standard_error(request, "bad_signature", "The authorization is malformed") from None

    keys = _find_keys(aws, access_key)
    if keys is None or keys.token != fields.get("Security-Token"):
        raise standard_error(request, "unknown_key", "The security token included in the request is invalid.")
    if keys.expires <= time.time():
        raise standard_error(request, "expired", "The security token included in the request is expired")

    age = time.time() + aws.clock_offset - signed_at
    if "Expires" in fields and age > lifetime:
        raise denied(request, "Request has expired")
    if not -_MAX_SKEW_SECONDS <= age <= lifetime:
        raise standard_error(request, "skewed", "Signature expired: the request time is too far from now.")

    service = request.call.service
    expected = _signature(request.http, fields, scope, keys)
    if signed_service != service or fields.get("Signature") != expected:
        raise standard_error(request, "bad_signature", "The request signature we calculated does not match.")
    if not _serves_region(aws, service, region):
        raise standard_error(request, "bad_signature", "Credential should be scoped to a valid region.")

    instance = aws.instance
    request.region = region
    if keys is USER_KEYS:
        request.caller = instance.arn("iam", "user/laptop")
    else:
        request.caller = instance.arn("sts", f"assumed-role/{instance.role}/{instance.id}")


def _find_keys(aws: Account, access_key: str) -> Keys | None:
    for keys in (USER_KEYS, *aws.instance.keys):
        if keys.access_key == access_key:
            return keys
    return None


def _serves_region(aws: Account, service: str, region: str) -> bool:
    if service == "s3":
        return True  # S3 checks the region later, against the bucket's.
    if service == "sts" and region == "us-east-1":
        return True  # This is how STS's global endpoint is signed for.
    return region == aws.instance.region


def _signing_fields(http: HttpRequest) -> dict[str, str]:
    """Read the signature's fields from the headers, or else from the query of a presigned URL."""
    if "authorization" not in http.headers:
        return {name.removeprefix("X-Amz-"): value for name, value in parse_qsl(http.query)}

    fields = dict(re.findall(r"(Credential|SignedHeaders|Signature)=([^,\s]+)", http.headers["authorization"]))
    for name in ("Date", "Security-Token"):
        value = http.headers.get(f"x-amz-{name.lower()}")
        if value:
            fields[name] = value
    return fields


def _signature(http: HttpRequest, fields: dict[str, str], scope: str, keys: Keys) -> str:
    digest = hashlib.sha256(_canonical_request(http, fields).encode()).hexdigest()
    string_to_sign = f"AWS4-HMAC-SHA256\n{fields['Date']}\n{scope}\n{digest}"

    signing_key = f"AWS4{keys.secret_key}".encode()
    for part in scope.split("/"):
        signing_key = hmac.digest(signing_key, part.encode(), "sha256")
    return hmac.digest(signing_key, string_to_sign.encode(), "sha256").hex()


def _canonical_request(http: HttpRequest, fields: dict[str, str]) -> str:
    query = []
    for name, value in parse_qsl(http.query, keep_blank_values=True):
        if name != "X-Amz-Signature":
            query.append((quote(name, safe=""), quote(value, safe="")))

    signed_headers = fields.get("SignedHeaders", "host")
    header_lines = []
    for name in signed_headers.split(";"):
        value = " ".join(http.headers.get(name, "").split())
        header_lines.append(f"{name}:{value}\n")

    is_presigned = "Expires" in fields
    payload_hash = "UNSIGNED-PAYLOAD" if is_presigned else hashlib.sha256(http.body).hexdigest()
    lines = [
        http.method,
        quote(unquote(http.path)),
        "&".join(f"{name}={value}" for name, value in sorted(query)),
        "".join(header_lines),
        signed_headers,
        http.headers.get("x-amz-content-sha256", payload_hash),
    ]
    return "\n".join(lines)
