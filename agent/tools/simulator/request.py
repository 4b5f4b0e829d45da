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
    "2016-11-15": "ec2",
}
_S3_ACTIONS = {
    ("GET", True): "GetObject",
    ("HEAD", True): "HeadObject",
    ("PUT", True): "PutObject",
    ("GET", False): "ListObjectsV2",
}


@dataclass
class Request:
    http: HttpRequest
    call: Call
    protocol: str  # imds, s3, json, query, query-json or ec2: the shape of its replies
    caller: str = "anonymous"  # an ARN, once the request is authenticated
    region: str | None = None  # the one it was signed for

    @property
    def params(self) -> dict[str, Any]:
        return self.call.params

    def members(self, prefix: str) -> list[str]:
        """A list in the query protocols: PREFIX.1, PREFIX.2 and so on."""
        return [value for name, value in self.params.items() if name.rpartition(".")[0] == prefix]


def parse(http: HttpRequest) -> Request:
    def request(service: str, action: str, params: dict[str, Any], protocol: str) -> Request:
        return Request(http, Call(time.time(), service, action, params), protocol)

    imds = re.fullmatch(r"/(?:latest|\d{4}-\d\d-\d\d)(?:/(.*))?", http.path)
    if imds and "x-amz-date" not in http.headers:  # a bucket may be called "latest"
        path = unquote(imds[1] or "").strip("/")
        return request("imds", "token" if path == "api/token" else path, {}, "imds")
    if http.path.startswith(f"/{WAIT_HANDLE_BUCKET}"):
        return request("wait_handle", "signal", _json_object(http.body), "s3")
    target, _, action = http.headers.get("x-amz-target", "").partition(".")
    if target in _BY_TARGET:
        return request(_BY_TARGET[target], action, _json_object(http.body), "json")

    form = http.body.decode(errors="replace") if http.method == "POST" else http.query
    params = dict(parse_qsl(form, keep_blank_values=True))
    if http.path == "/" and params.get("Version") in _BY_VERSION:
        service = _BY_VERSION[params.pop("Version")]
        protocol = "query-json" if params.get("ContentType") == "JSON" else "query"
        return request(service, params.pop("Action", ""), params, "ec2" if service == "ec2" else protocol)

    bucket, _, key = http.path[1:].partition("/")
    params = {name: value for name, value in params.items() if not name.startswith("X-Amz-")}
    # Reported: S3 reads a bare plus in a path as a space.
    params.update(Bucket=unquote(bucket), Key=unquote_plus(key))
    params.update({n: http.headers[n.lower()] for n in ("Range", "If-Match") if n.lower() in http.headers})
    return request("s3", _S3_ACTIONS.get((http.method, bool(key)), http.method), params, "s3")


def _json_object(body: bytes) -> dict[str, Any]:
    try:
        value = json.loads(body)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}
