"""A client for version 2 of the instance metadata service (IMDS)."""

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
LONGEST_RETRY_AFTER_SECONDS = 10
LARGEST_ITEM = 1 << 20
_HINT = (
    "check that the instance's metadata options enable the endpoint; in a container the hop limit must be 2; "
    "on an IPv6-only subnet set AWS_EC2_METADATA_SERVICE_ENDPOINT_MODE=IPv6"
)


def is_disabled() -> bool:
    return os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true"


def endpoint() -> str:
    configured = os.environ.get("AWS_EC2_METADATA_SERVICE_ENDPOINT")
    if configured:
        return configured.rstrip("/")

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
        """Return the item at /latest/PATH, or None if there is none."""
        if is_disabled():
            raise Denied("imds_unreachable", "IMDS is turned off by AWS_EC2_METADATA_DISABLED", "unset it")
        return retry(lambda: self._get_once(path, deadline), deadline, longest=4, quiet=quiet)

    def text(self, path: str, deadline: Deadline, *, quiet: bool = False) -> str | None:
        """Return the item at /latest/meta-data/PATH, or None if there is none."""
        body = self.get(f"meta-data/{path}", deadline, quiet=quiet)
        if body is None:
            return None
        return body.decode("utf-8", "replace")

    def _get_once(self, path: str, deadline: Deadline) -> bytes | None:
        # A token that has expired is replaced at once. If the new one is refused too, the caller backs off.
        for _ in range(2):
            token = self._token or self._new_token(deadline)
            status, body = self._send("GET", path, {"X-aws-ec2-metadata-token": token}, deadline)
            if status != 401:
                break
            self._token = ""

        if status == 200:
            return body
        if status == 404:
            return None
        raise _status_error(status, path)

    def _new_token(self, deadline: Deadline) -> str:
        lifetime = {"X-aws-ec2-metadata-token-ttl-seconds": str(TOKEN_SECONDS)}
        status, body = self._send("PUT", "api/token", lifetime, deadline)
        token = body.decode("latin-1").strip()
        fits_in_a_header = bool(token) and token.isascii() and token.isprintable()
        if status != 200 or not fits_in_a_header:
            raise _status_error(status, "a token")
        self._token = token
        return token

    def _send(self, method: str, path: str, headers: dict[str, str], deadline: Deadline) -> tuple[int, bytes]:
        request = requests.PreparedRequest()
        request.method = method
        request.url = f"{endpoint()}/latest/{quote(path, safe='/:@=,+')}"
        request.prepare_headers(headers)

        attempt_deadline = deadline.at_most(ATTEMPT_SECONDS)
        try:
            with send(self._adapter, request, attempt_deadline, ATTEMPT_SECONDS) as response:
                body = read_body(response, attempt_deadline, LARGEST_ITEM)
        except (*NETWORK_ERRORS, ValueError) as error:
            problem = f"IMDS does not answer: {describe_failure(error)}"
            raise Transient("imds_unreachable", problem, _HINT) from error

        with contextlib.suppress(KeyError, ValueError):
            retry_after = int(response.headers["Retry-After"])
            deadline.sleep(min(retry_after, LONGEST_RETRY_AFTER_SECONDS))
        return response.status_code, body


def _status_error(status: int, subject: str) -> AgentError:
    message = f"IMDS answered {status} when asked for {subject}"
    if status == 400:
        return AgentError("imds_unreachable", message, _HINT)
    if status == 403:
        return Denied("imds_unreachable", message, _HINT)
    return Transient("imds_unreachable", message, _HINT)
