"""An IMDSv2 client."""

from __future__ import annotations

import contextlib
import os
from urllib.parse import quote

import requests
from requests.adapters import HTTPAdapter

from agent.aws.http import NETWORK_ERRORS, describe_failure, read_body, send
from agent.deadline import Deadline
from agent.errors import AgentError, Denied, Transient
from agent.retry import retry

ENDPOINTS = {"ipv4": "http://169.254.169.254", "ipv6": "http://[fd00:ec2::254]"}
TOKEN_SECONDS = 21600
ATTEMPT_SECONDS = 3
_HINT = (
    "check that the instance's metadata options enable the endpoint; in a container the hop limit must be 2; "
    "on an IPv6-only subnet set AWS_EC2_METADATA_SERVICE_ENDPOINT_MODE=IPv6"
)


def is_disabled() -> bool:
    return os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true"


def endpoint() -> str:
    if given := os.environ.get("AWS_EC2_METADATA_SERVICE_ENDPOINT"):
        return given.rstrip("/")
    mode = os.environ.get("AWS_EC2_METADATA_SERVICE_ENDPOINT_MODE") or "IPv4"
    if mode.lower() not in ENDPOINTS:
        raise AgentError(
            "imds_unreachable",
            f'AWS_EC2_METADATA_SERVICE_ENDPOINT_MODE is "{mode}"',
            "set it to IPv4 or IPv6",
        )
    return ENDPOINTS[mode.lower()]


class Imds:
    def __init__(self) -> None:
        self._adapter = HTTPAdapter()
        self._token = ""

    def get(self, path: str, deadline: Deadline, *, quiet: bool = False) -> bytes | None:
        """The item at /latest/PATH, or None if there is none."""
        if is_disabled():
            raise Denied("imds_unreachable", "IMDS is turned off by AWS_EC2_METADATA_DISABLED", "unset it")
        return retry(lambda: self._get_once(path, deadline), deadline, longest=4, quiet=quiet)

    def text(self, path: str, deadline: Deadline, *, quiet: bool = False) -> str | None:
        """The item at /latest/meta-data/PATH."""
        body = self.get(f"meta-data/{path}", deadline, quiet=quiet)
        return None if body is None else body.decode("utf-8", "replace")

    def _get_once(self, path: str, deadline: Deadline) -> bytes | None:
        for _ in range(2):  # a token that has expired is replaced at once; after that, with backoff
            token = self._token or self._new_token(deadline)
            status, body = self._send("GET", path, {"X-aws-ec2-metadata-token": token}, deadline)
            if status != 401:
                break
            self._token = ""
        if status not in (200, 404):
            raise _refusal(status, path)
        return body if status == 200 else None

    def _new_token(self, deadline: Deadline) -> str:
        lifetime = {"X-aws-ec2-metadata-token-ttl-seconds": str(TOKEN_SECONDS)}
        status, body = self._send("PUT", "api/token", lifetime, deadline)
        token = body.decode("latin-1").strip()
        if status != 200 or not (token and token.isascii() and token.isprintable()):
            raise _refusal(status, "a token")
        self._token = token
        return token

    def _send(self, method: str, path: str, headers: dict[str, str], deadline: Deadline) -> tuple[int, bytes]:
        request = requests.PreparedRequest()
        request.method, request.url = method, f"{endpoint()}/latest/{quote(path, safe='/:@=,+')}"
        request.prepare_headers(headers)
        attempt = deadline.at_most(ATTEMPT_SECONDS)
        try:
            with send(self._adapter, request, attempt, ATTEMPT_SECONDS) as response:
                body = read_body(response, attempt, 1 << 20)
        except (*NETWORK_ERRORS, ValueError) as error:
            problem = f"IMDS does not answer: {describe_failure(error)}"
            raise Transient("imds_unreachable", problem, _HINT) from error
        with contextlib.suppress(KeyError, ValueError):
            deadline.sleep(min(10, int(response.headers["Retry-After"])))
        return response.status_code, body


def _refusal(status: int, subject: str) -> AgentError:
    kind = {400: AgentError, 403: Denied}.get(status, Transient)
    return kind("imds_unreachable", f"IMDS answered {status} when asked for {subject}", _HINT)
