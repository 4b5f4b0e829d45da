"""Makes HTTP requests, one attempt at a time, and turns each failure into an error that a user can act on."""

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
CHUNK_BYTES = 1 << 18
CERTIFICATE_NOT_YET_VALID = 9  # This is OpenSSL's X509_V_ERR_CERT_NOT_YET_VALID.
NETWORK_ERRORS = (requests.RequestException, urllib3.exceptions.HTTPError, http.client.HTTPException)
_NOT_CONNECTED = (urllib3.exceptions.NewConnectionError, urllib3.exceptions.ConnectTimeoutError)
# Each of these may refuse a URL by raising. `rehearse` adds one, to keep off real AWS.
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
    adapter: HTTPAdapter,
    prepared: requests.PreparedRequest,
    deadline: Deadline,
    read_seconds: float,
    *,
    trust: str | bool = True,
    proxies: dict[str, str] | None = None,
) -> requests.Response:
    """Send a request, and read the reply's headers. They have a short bound, so that there is time to try again."""
    screen(str(prepared.url))
    reply_deadline = deadline.at_most(sockets.CONNECT_SECONDS + read_seconds)
    with sockets.within(reply_deadline):
        response = adapter.send(prepared, stream=True, timeout=read_seconds, verify=trust, proxies=proxies)

    reply_deadline.reset(math.inf)  # The body may be a long download.
    response.raw.enforce_content_length = True  # Otherwise urllib3 1.26 accepts a body that was cut short.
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
    """Make one request, and follow no redirect.

    `trust` is a file of certificates, or False for any. `variables` stand in for the environment's proxies and trust.
    """
    prepared = _prepare(method, url, headers, body)
    with _exchange(
        prepared, deadline, direct=direct, read_seconds=read_seconds, trust=trust, variables=variables
    ) as response:
        yield response


@contextlib.contextmanager
def get(url: str, deadline: Deadline, headers: Mapping[str, str] | None = None) -> Iterator[requests.Response]:
    """Yield a 200 reply, after any redirects. Any other status is raised as the error that it stands for."""
    prepared = _prepare("GET", url, headers, None)
    for _ in range(requests.models.DEFAULT_REDIRECT_LIMIT):
        with _exchange(prepared, deadline) as response:
            if not response.is_redirect:
                if response.status_code != 200:
                    raise status_error(response.status_code, public_url(url))
                yield response
                return
            prepared = _redirected(response)

        next_url = str(prepared.url)
        if response.url.startswith("https://") and not next_url.startswith("https://"):
            problem = f"{public_url(url)} redirects to {public_url(next_url)}, which is not https"
            raise AgentError("download_failed", problem, "use a source that stays on https")
    raise AgentError("download_failed", f"{public_url(url)} redirects in a loop", "check the URL")


def _prepare(method: str, url: str, headers: Mapping[str, str] | None, body: bytes | None) -> requests.PreparedRequest:
    """Prepare a request without a session, which would let .netrc replace our headers."""
    SECRETS.add_url(url)
    all_headers = {"User-Agent": USER_AGENT, "Accept": "*/*", "Accept-Encoding": "identity"}
    if headers:
        all_headers.update(headers)

    try:
        prepared = requests.Request(method, url, all_headers, data=body).prepare()
    except ValueError as error:
        raise network_error(error, public_url(url)) from error

    # A user and a password are in a header by now. Left here, they would pass for part of a cookie's host.
    prepared.url = requests.utils.urldefragauth(str(prepared.url))
    return prepared


def _redirected(response: requests.Response) -> requests.PreparedRequest:
    """Return the request that follows a redirect. requests decides which credentials and cookies go with it."""
    response.raw.close()  # Otherwise requests would read the whole body first, however long.
    with requests.Session() as session:
        session.trust_env = False
        redirects = session.resolve_redirects(response, response.request, yield_requests=True)
        following: Any = next(redirects)

    following.prepare_auth(None)  # This takes a user and a password from the new URL.
    SECRETS.add_url(following.url)
    return cast(requests.PreparedRequest, following)


@contextlib.contextmanager
def _exchange(
    prepared: requests.PreparedRequest,
    deadline: Deadline,
    *,
    direct: bool = False,
    read_seconds: float = READ_SECONDS,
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
            response = send(adapter, prepared, deadline, read_seconds, trust=trust, proxies=proxies)
        except (OSError, ValueError, *NETWORK_ERRORS) as error:
            raise network_error(error, public_url(url)) from error

        # From here on an OSError is the caller's own, such as a full disk.
        try:
            with response:
                yield response
        except (ValueError, *NETWORK_ERRORS) as error:
            raise network_error(error, public_url(url)) from error


def _proxies(url: str, variables: Mapping[str, str] | None) -> dict[str, str]:
    proxies = requests.utils.get_environ_proxies(url) if variables is None else routes.proxies_in(variables, url)
    return {scheme: _with_scheme(proxy) for scheme, proxy in proxies.items()}


def _with_scheme(proxy: str) -> str:
    """botocore and curl take squid:3128 for a host and a port, but requests would take squid for a scheme."""
    if "://" in proxy:
        return proxy
    return f"http://{proxy.lstrip('/')}"


def chunks(response: requests.Response) -> Iterator[bytes]:
    """Yield the body as it is stored, without undoing a Content-Encoding."""
    return response.raw.stream(CHUNK_BYTES, decode_content=False)


def content_length(response: requests.Response) -> int:
    length = response.headers.get("Content-Length", "")
    return int(length) if length.isdecimal() else 0


def has_known_end(response: requests.Response) -> bool:
    """Tell whether a body that is cut short can be told from a whole one."""
    return bool(content_length(response) or response.raw.chunked)


def version_of(response: requests.Response) -> str:
    version = response.headers.get("ETag") or response.headers.get("Last-Modified") or ""
    return version.strip('"')


def read_body(response: requests.Response, deadline: Deadline, most: int) -> bytes:
    """Read a small body. Of one that has over `most` bytes, read just enough to show that.

    A body that comes too slowly is given up while there is time to try again.
    """
    seconds = READ_SECONDS + content_length(response) / SLOWEST_BYTES_A_SECOND
    body = b""
    with sockets.within(deadline.at_most(seconds)):
        for chunk in chunks(response):
            body += chunk
            if len(body) > most:
                break
    return body


def status_error(status: int, subject: str) -> AgentError:
    phrase = http.client.responses.get(status, "")
    message = f"{subject}: HTTP {status} {phrase}".rstrip()
    if status in (404, 410):
        return Missing("not_found", message, "check the URL")
    if status in (401, 403):
        return Denied("access_denied", message, "check the URL, and that it has not expired")
    if status in (408, 429) or status >= 500:
        return Transient("download_failed", message)
    return AgentError("download_failed", message)


def network_error(error: BaseException, subject: str) -> AgentError:
    message = f"{subject}: {describe_failure(error)}"
    cause = _root_cause(error)
    if isinstance(cause, ssl.SSLCertVerificationError):
        hint = "add the issuer to the system's trust store, or name a bundle in AWS_CA_BUNDLE"
        if cause.verify_code == CERTIFICATE_NOT_YET_VALID:
            # The clock may not be set this early in the boot.
            return Transient("unreachable", message, hint)
        return AgentError("unreachable", message, hint)
    if isinstance(error, ValueError):
        return AgentError("unreachable", message, "check the URL")
    if isinstance(cause, FileNotFoundError):
        return Transient("unreachable", f"{subject}: the CA bundle does not exist", "check AWS_CA_BUNDLE")
    return Transient("unreachable", message, "check the route, the DNS, the security group and the proxy")


def describe_failure(error: BaseException) -> str:
    cause = _root_cause(error)
    if isinstance(cause, (http.client.IncompleteRead, urllib3.exceptions.IncompleteRead)):
        return "the body was cut short"
    plain_text = getattr(cause, "verify_message", "") or getattr(cause, "strerror", "")
    return str(plain_text or cause)


def never_connected(error: BaseException) -> bool:
    """Tell whether the request failed before it had a connection. A server that is slow to reply does not count."""
    return any(isinstance(cause, _NOT_CONNECTED) for cause in causes(error))


def causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _root_cause(error: BaseException) -> BaseException:
    """Unwrap the libraries' exceptions, down to the one that says what happened on the network."""
    while not isinstance(error, ssl.SSLError):
        inner = error.__cause__ or error.__context__
        # An error of these types was only being handled at the time, and is not the cause.
        if inner is None or isinstance(inner, (AgentError, TypeError, AttributeError)):
            break
        error = inner
    return error
