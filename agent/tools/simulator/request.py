"""Tell which service a request is for, and read its action and parameters."""

from __future__ import annotations

import json
import re
import time
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, unquote, unquote_plus

from .server import HttpRequest
from .timeline import Call

WAIT_HANDLE_BUCKET = "cloudformation-waitcondition-"

_BY_TARGET = {"AmazonSSM": "ssm", "secretsmanager": "secretsmanager", "AmazonEC2ContainerRegistry_V20150921": "ecr"}
_BY_VERSION = {
    "2010-05-15": "cloudformation",
    "2011-01-01": "autoscaling",
    "2011-06-15": "sts",
    # Classic balancers and target groups have two APIs, but one name in signatures and policies.
    "2012-06-01": "elasticloadbalancing",
    "2015-12-01": "elasticloadbalancing",
    "2016-11-15": "ec2",
}
_OBJECT_ACTIONS = {"GET": "GetObject", "HEAD": "HeadObject", "PUT": "PutObject"}
_BUCKET_ACTIONS = {"GET": "ListObjectsV2"}
_IMDS_PATH = re.compile(r"/(?:latest|\d{4}-\d\d-\d\d)(?:/(.*))?")


@dataclass
class Request:
    http: HttpRequest
    call: Call
    protocol: str  # This decides the shape of the reply: imds, s3, json, query, query-json or ec2.
    caller: str = "anonymous"  # This becomes an ARN once the request is authenticated.
    region: str | None = None  # This is the region that the request was signed for.

    @property
    def params(self) -> dict[str, Any]:
        return self.call.params

    def members(self, prefix: str) -> list[str]:
        """Read a list as the query protocols send it: PREFIX.1, PREFIX.2 and so on."""
        return [value for name, value in self.params.items() if name.rpartition(".")[0] == prefix]

    def member_fields(self, prefix: str, field: str) -> list[str]:
        """Read one field from a list of structures: PREFIX.1.FIELD, PREFIX.2.FIELD and so on."""
        pattern = re.compile(rf"{re.escape(prefix)}\.\d+\.{field}")
        return [value for name, value in self.params.items() if pattern.fullmatch(name)]


def parse(http: HttpRequest) -> Request:
    imds_match = _IMDS_PATH.fullmatch(http.path)
    # A signed request is not for IMDS, because a bucket may be called "latest".
    if imds_match and "x-amz-date" not in http.headers:
        path = unquote(imds_match[1] or "").strip("/")
        action = "token" if path == "api/token" else path
        return _new_request(http, "imds", action, {}, protocol="imds")

    if http.path.startswith(f"/{WAIT_HANDLE_BUCKET}"):
        return _new_request(http, "wait_handle", "signal", _json_object(http.body), protocol="s3")

    target, _, action = http.headers.get("x-amz-target", "").partition(".")
    if target in _BY_TARGET:
        return _new_request(http, _BY_TARGET[target], action, _json_object(http.body), protocol="json")

    form = http.body.decode(errors="replace") if http.method == "POST" else http.query
    params = dict(parse_qsl(form, keep_blank_values=True))
    if http.path == "/" and params.get("Version") in _BY_VERSION:
        return _parse_query(http, params)
    return _parse_s3(http, params)


def _parse_query(http: HttpRequest, params: dict[str, str]) -> Request:
    service = _BY_VERSION[params.pop("Version")]
    action = params.pop("Action", "")
    if service == "ec2":
        protocol = "ec2"
    elif params.get("ContentType") == "JSON":
        protocol = "query-json"
    else:
        protocol = "query"
    return _new_request(http, service, action, params, protocol)


def _parse_s3(http: HttpRequest, query: dict[str, str]) -> Request:
    bucket, _, key = http.path[1:].partition("/")
    params = {name: value for name, value in query.items() if not name.startswith("X-Amz-")}
    params["Bucket"] = unquote(bucket)
    # Reported: S3 reads a bare plus in a path as a space.
    params["Key"] = unquote_plus(key)
    for name in ("Range", "If-Match"):
        if name.lower() in http.headers:
            params[name] = http.headers[name.lower()]

    actions = _OBJECT_ACTIONS if key else _BUCKET_ACTIONS
    action = actions.get(http.method, http.method)
    return _new_request(http, "s3", action, params, protocol="s3")


def _new_request(http: HttpRequest, service: str, action: str, params: dict[str, Any], protocol: str) -> Request:
    return Request(http, Call(time.time(), service, action, params), protocol)


def _json_object(body: bytes) -> dict[str, Any]:
    try:
        value = json.loads(body)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}
