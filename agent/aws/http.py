"""HTTP through requests: one attempt a call, each body counted, each failure put in words."""

from __future__ import annotations

import contextlib
import http.client
import ipaddress
import math
import os
import ssl
from collections.abc import Iterator, Mapping
from typing import Any, Callable, cast
from urllib.parse import urlsplit

import requests
import urllib3
from requests.adapters import HTTPAdapter

from agent import __version__
from agent.aws import routes, sockets
from agent.deadline import Deadline
from agent.errors import AgentError, Denied, Missing, Transient
from agent.redaction import SECRETS, public_url

USER_AGENT = f"bootstrap-agent/{__version__}"
READ_SECONDS = 15
SLOWEST_BYTES_A_SECOND = 16 << 10
NETWORK_ERRORS = (requests.RequestException, urllib3.exceptions.HTTPError, http.client.HTTPException)
# Each may refuse an address by raising. `rehearse` adds one, to keep off real AWS.
SCREENS: set[Callable[[str], None]] = set()


def screen(url: str) -> None:
    for check in SCREENS:
        check(url)


def is_loopback(url: str) -> bool:
    try:
        host = urlsplit(url).hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def send(
    adapter: HTTPAdapter, prepared: requests.PreparedRequest, deadline: Deadline, read_seconds: float, **options: Any
) -> requests.Response:
    """Up to the reply's headers, which have a bound of their own, so that there is time to try again."""
    screen(str(prepared.url))
    bound = deadline.at_most(sockets.CONNECT_SECONDS + read_seconds)
    with sockets.within(bound):
        response = adapter.send(prepared, stream=True, timeout=read_seconds, **options)
    bound.reset(math.inf)  # the body may be a long download
    response.raw.enforce_content_length = True  # or urllib3 1.26 passes a body that was cut short
    return response


@contextlib.contextmanager
def request(
    method: str,
    url: str,
    deadline: Deadline,
    *,
    headers: Mapping[str, str] | None = None,
    body: bytes | None = None,
    direct: bool = False,
    read_seconds: float = READ_SECONDS,
    trust: str | bool | None = None,
    variables: Mapping[str, str] | None = None,
) -> Iterator[requests.Response]:
    """One request, with no redirect.

    `trust` is a file of certificates, or False for any. `variables` stand in for the environment's proxies and trust.
    """
    prepared = _prepare(method, url, headers, body)
    with _exchange(prepared, deadline, direct, read_seconds, trust, variables) as response:
        yield response


@contextlib.contextmanager
def get(url: str, deadline: Deadline, headers: Mapping[str, str] | None = None) -> Iterator[requests.Response]:
    """A 200 reply, after any redirects, or the error that the status stands for."""
    prepared = _prepare("GET", url, headers, None)
    for _ in range(requests.models.DEFAULT_REDIRECT_LIMIT):
        with _exchange(prepared, deadline, False, READ_SECONDS) as response:
            if not response.is_redirect:
                if response.status_code != 200:
                    raise status_error(response.status_code, public_url(url))
                yield response
                return
            prepared = _redirected(response)
        if response.url.startswith("https://") and not str(prepared.url).startswith("https://"):
            problem = f"{public_url(url)} redirects to {public_url(str(prepared.url))}, which is not https"
            raise AgentError("download_failed", problem, "use a source that stays on https")
    raise AgentError("download_failed", f"{public_url(url)} redirects in a loop", "check the URL")


def _prepare(method: str, url: str, headers: Mapping[str, str] | None, body: bytes | None) -> requests.PreparedRequest:
    """Not by a session, which would let .netrc replace our headers."""
    SECRETS.add_url(url)
    every_header = {"User-Agent": USER_AGENT, "Accept": "*/*", "Accept-Encoding": "identity", **(headers or {})}
    try:
        prepared = requests.Request(method, url, every_header, data=body).prepare()
    except ValueError as error:
        raise network_error(error, public_url(url)) from error
    # A user and a password are in a header by now. Left here, they would pass for part of a cookie's host.
    prepared.url = requests.utils.urldefragauth(str(prepared.url))
    return prepared


def _redirected(response: requests.Response) -> requests.PreparedRequest:
    """The next request. requests decides which credentials and cookies go with it."""
    response.raw.close()  # or it would read the whole body first, however long
    with requests.Session() as session:
        session.trust_env = False
        following: Any = next(session.resolve_redirects(response, response.request, yield_requests=True))
    following.prepare_auth(None)  # from a user and a password in the new address
    SECRETS.add_url(following.url)
    return cast(requests.PreparedRequest, following)


@contextlib.contextmanager
def _exchange(
    prepared: requests.PreparedRequest,
    deadline: Deadline,
    direct: bool,
    read_seconds: float,
    trust: str | bool | None = None,
    variables: Mapping[str, str] | None = None,
) -> Iterator[requests.Response]:
    url = str(prepared.url)
    if trust is None:
        trust = routes.ca_bundle(os.environ if variables is None else variables)
    if not trust:
        urllib3.disable_warnings(urllib3.exceptions.InsecureRequestWarning)
    with contextlib.closing(HTTPAdapter()) as adapter:
        try:
            proxies = {} if direct else _proxies(url, variables)
            response = send(adapter, prepared, deadline, read_seconds, verify=trust, proxies=proxies)
        except (OSError, ValueError, *NETWORK_ERRORS) as error:
            raise network_error(error, public_url(url)) from error
        try:
            with response:
                yield response
        except (ValueError, *NETWORK_ERRORS) as error:  # an OSError here is the caller's own, such as a full disk
            raise network_error(error, public_url(url)) from error


def _proxies(url: str, variables: Mapping[str, str] | None) -> dict[str, str]:
    found = requests.utils.get_environ_proxies(url) if variables is None else routes.proxies_in(variables, url)
    # botocore and curl take squid:3128 for a host and a port. requests would take squid for a scheme.
    return {kind: proxy if "://" in proxy else f"http://{proxy.lstrip('/')}" for kind, proxy in found.items()}


def chunks(response: requests.Response) -> Iterator[bytes]:
    """The stored bytes, never unzipped."""
    return response.raw.stream(1 << 18, decode_content=False)


def content_length(response: requests.Response) -> int:
    length = response.headers.get("Content-Length", "")
    return int(length) if length.isdecimal() else 0


def has_an_end(response: requests.Response) -> bool:
    """Whether a body that is cut short can be told from a whole one."""
    return bool(content_length(response) or response.raw.chunked)


def version_of(response: requests.Response) -> str:
    return (response.headers.get("ETag") or response.headers.get("Last-Modified") or "").strip('"')


def read_body(response: requests.Response, deadline: Deadline, most: int) -> bytes:
    """Of a larger one, just enough to show that it is."""
    body = b""
    with reading(response, deadline):
        for chunk in chunks(response):
            body += chunk
            if len(body) > most:
                break
    return body


def reading(response: requests.Response, deadline: Deadline) -> contextlib.AbstractContextManager[None]:
    """The bound on a body that is no download. One that drips is given up while there is time to try again."""
    return sockets.within(deadline.at_most(READ_SECONDS + content_length(response) / SLOWEST_BYTES_A_SECOND))


def status_error(status: int, subject: str) -> AgentError:
    message = f"{subject}: HTTP {status} {http.client.responses.get(status, '')}".rstrip()
    if status in (404, 410):
        return Missing("not_found", message, "check the URL")
    if status in (401, 403):
        return Denied("access_denied", message, "check the URL, and that it has not expired")
    kind = Transient if status in (408, 429) or status >= 500 else AgentError
    return kind("download_failed", message)


def network_error(error: BaseException, subject: str) -> AgentError:
    message = f"{subject}: {describe_failure(error)}"
    cause = _root_cause(error)
    if isinstance(cause, ssl.SSLCertVerificationError):
        hint = "add the issuer to the system's trust store, or name a bundle in AWS_CA_BUNDLE"
        early = cause.verify_code == 9  # not yet valid: the clock may not be set this early in the boot
        return (Transient if early else AgentError)("unreachable", message, hint)
    if isinstance(error, ValueError):
        return AgentError("unreachable", message, "check the URL")
    if isinstance(cause, FileNotFoundError):
        return Transient("unreachable", f"{subject}: the CA bundle does not exist", "check AWS_CA_BUNDLE")
    return Transient("unreachable", message, "check the route, the DNS, the security group and the proxy")


def describe_failure(error: BaseException) -> str:
    cause = _root_cause(error)
    if isinstance(cause, (http.client.IncompleteRead, urllib3.exceptions.IncompleteRead)):
        return "the body was cut short"
    return str(getattr(cause, "verify_message", "") or getattr(cause, "strerror", "") or cause)


def _root_cause(error: BaseException) -> BaseException:
    while inner := error.__cause__ or error.__context__:
        if isinstance(error, ssl.SSLError) or isinstance(inner, (AgentError, TypeError, AttributeError)):
            break
        error = inner
    return error
