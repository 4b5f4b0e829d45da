"""Chooses the proxy, the trusted certificates and the endpoint for a request.

The config's `env` may hold the only way out of a private subnet. It may as well name a proxy or a CA bundle that a
later step was to set up. So a signal that cannot get through with those variables is next tried with the ones that
the agent was started with.
"""

from __future__ import annotations

import contextlib
import functools
import os
import ssl
import tempfile
import urllib.request
from collections.abc import Iterator, Mapping
from pathlib import Path
from urllib.parse import urlsplit

from agent.errors import AgentError, Transient
from agent.state.request import agent_environment, own_environment

SIGNAL_SERVICES = ("autoscaling", "cloudformation", "ec2")  # Only signals call these, and a failure may need any.
# The services that the agent calls for itself, each with the variable that names its endpoint.
_OWN_ENDPOINTS = {
    "autoscaling": "AWS_ENDPOINT_URL_AUTO_SCALING",
    "cloudformation": "AWS_ENDPOINT_URL_CLOUDFORMATION",
    "ec2": "AWS_ENDPOINT_URL_EC2",
    "elb": "AWS_ENDPOINT_URL_ELASTIC_LOAD_BALANCING",
    "elbv2": "AWS_ENDPOINT_URL_ELASTIC_LOAD_BALANCING_V2",
}
_ANY_ENDPOINT = "AWS_ENDPOINT_URL"
# For each destination, whether its next try leaves the config's settings out.
_avoids_config: dict[str, bool] = {}


@contextlib.contextmanager
def signal_route(destination: str) -> Iterator[Mapping[str, str] | None]:
    """Yield the variables for one attempt at a signal, or None for the environment as it is."""
    own = own_environment()
    configured = agent_environment(os.environ)
    if own == configured:
        yield None
        return

    avoids_config = _avoids_config.get(destination, False)
    config_sets_endpoint = own.get(_ANY_ENDPOINT) != configured.get(_ANY_ENDPOINT)
    try:
        if avoids_config:
            yield own
        elif destination in _OWN_ENDPOINTS and config_sets_endpoint:
            # That endpoint is for the steps' own store, such as MinIO, which would answer a signal with a refusal.
            yield {**configured, _ANY_ENDPOINT: own.get(_ANY_ENDPOINT, "")}
        else:
            yield None
    except AgentError as error:
        if error.code != "unreachable":
            raise
        _avoids_config[destination] = not avoids_config
        raise Transient(error.code, error.message, error.hint) from error


def endpoint_in(variables: Mapping[str, str], service: str) -> str | None:
    if variables.get("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "").lower() == "true":
        return None
    name = _OWN_ENDPOINTS.get(service, f"{_ANY_ENDPOINT}_{service.upper()}")
    return variables.get(name) or variables.get(_ANY_ENDPOINT) or None


def proxies_in(variables: Mapping[str, str], url: str) -> dict[str, str]:
    """Return the proxies that botocore would choose, if these variables were the environment."""
    proxies = {}
    for kind in ("http", "https", "no"):
        value = variables.get(f"{kind}_proxy") or variables.get(f"{kind.upper()}_PROXY")
        if value:
            proxies[kind] = value

    is_exempt = urllib.request.proxy_bypass_environment(urlsplit(url).netloc, proxies)  # type: ignore[attr-defined]
    return {} if is_exempt else proxies


def ca_bundle(variables: Mapping[str, str]) -> str | bool:
    """Return the file of trusted certificates, or True for certifi's.

    The system's roots come before certifi's, as they include the site's own, and outlast our site-packages.
    """
    for name in ("AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"):
        if variables.get(name):
            return variables[name]

    system = ssl.get_default_verify_paths()
    if os.path.isfile(system.openssl_cafile):
        return system.openssl_cafile
    if system.capath:
        return _as_one_file(system.capath, os.stat(system.capath).st_mtime_ns)
    return True


@functools.cache
def _as_one_file(directory: str, changed_at: int) -> str | bool:
    """Some systems keep their roots only as a directory of hashed names, and botocore takes only a file.

    `changed_at` is only a key for the cache, so that a directory that has changed is read again.
    """
    roots = []
    for path in Path(directory).glob("????????.[0-9]"):
        if path.is_file():
            roots.append(path.read_bytes())
    if not roots:
        return True

    # The file has no name, and is kept in memory: the disk may be full, and not every Python has memfd_create.
    with tempfile.TemporaryFile(dir="/dev/shm") as file:
        file.write(b"\n".join(roots))
        descriptor = os.dup(file.fileno())
    return f"/proc/self/fd/{descriptor}"
