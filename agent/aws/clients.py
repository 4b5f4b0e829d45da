"""Makes and keeps boto3's clients. Each makes one attempt a call, as retries are the caller's business."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping
from typing import Any, Callable

import boto3.session
import botocore.config
import botocore.credentials
import botocore.exceptions
import botocore.loaders
import botocore.session
import botocore.utils

from agent.aws import http, routes, sockets
from agent.aws.instance import Keys
from agent.aws.refusals import translated
from agent.aws.trust import GetSender
from agent.state.request import agent_environment

# A client may open more, but keeps only this many idle for each host. Those of its ten hosts fit in 1,024 descriptors.
MOST_IDLE_CONNECTIONS = 64
# EC2's whole model takes 30 MB, which the guard would hold for a whole run. Ours has the one call that it makes.
_SMALL_MODELS = os.path.join(os.path.dirname(__file__), "models")


class Clients:
    def __init__(self, current_keys: Callable[[], Keys] | None, *, for_steps: bool) -> None:
        """Without a source of keys, boto3 finds them as it would on a laptop."""
        self._for_steps = for_steps
        model_folders = [] if for_steps else [_SMALL_MODELS]
        with translated("AWS settings"):
            self._session = _new_session(current_keys, model_folders)

        # A step's own call may rightly be silent for minutes, so only its deadline bounds it.
        self._read_seconds = None if for_steps else http.READ_SECONDS
        self._cache: dict[object, Any] = {}
        self._lock = threading.Lock()

    def get(self, service: str, region: str, variables: Mapping[str, str] | None = None) -> Any:
        """Return a shared client. `variables` stand in for the environment's proxies, trust and endpoints."""
        settings = agent_environment(os.environ) if variables is None else variables
        trust = routes.ca_bundle(settings)

        # A client fixes these settings when it is made, and the config's `env` may change them later.
        key = (service, region, trust, *sorted(settings.items()))
        with self._lock, translated(service):
            if key not in self._cache:
                self._cache[key] = self._new_client(service, region, trust, variables)
            return self._cache[key]

    def unshared(self, service: str, region: str) -> Any:
        """Return a client that has no connection left from an earlier call. The caller closes it."""
        with self._lock, translated(service):
            return self._new_client(service, region, routes.ca_bundle(os.environ), None)

    def default_region(self) -> str | None:
        with self._lock, translated("AWS settings"):
            return self._session.region_name

    def _new_client(self, service: Any, region: str, trust: str | bool, variables: Mapping[str, str] | None) -> Any:
        options = self._common_options()

        def create(endpoint: str | None) -> Any:
            config = botocore.config.Config(**options)
            return self._session.client(service, region, verify=trust, endpoint_url=endpoint, config=config)

        endpoint = None
        if variables is not None:
            options["ignore_configured_endpoint_urls"] = True
            options["use_fips_endpoint"] = variables.get("AWS_USE_FIPS_ENDPOINT", "").lower() == "true"
            options["use_dualstack_endpoint"] = variables.get("AWS_USE_DUALSTACK_ENDPOINT", "").lower() == "true"
            endpoint = routes.endpoint_in(variables, service)
            # NO_PROXY goes by the address, which only a client can work out.
            address = create(endpoint).meta.endpoint_url
            options["proxies"] = routes.proxies_in(variables, address)

        client = create(endpoint)
        client.meta.events.register("before-send", _screen)
        makes_downloads = service == "s3" and not self._for_steps
        if makes_downloads and _is_direct_tls(client):
            # This comes after the screen, which must see a request before it is sent.
            client.meta.events.register("before-send", GetSender(trust, client.meta.config).send)
        client.meta.events.register("before-parse", _refuse_short_body)
        return client

    def _common_options(self) -> dict[str, Any]:
        # In us-east-1, botocore's default is s3.amazonaws.com, which an interface endpoint does not serve.
        wants_global_s3 = os.environ.get("AWS_S3_US_EAST_1_REGIONAL_ENDPOINT") == "legacy"
        return {
            "retries": {"total_max_attempts": 1, "mode": "standard"},
            "defaults_mode": "legacy",  # "auto" would ask IMDS, with no deadline.
            "connect_timeout": sockets.CONNECT_SECONDS,
            "read_timeout": self._read_seconds,
            "max_pool_connections": MOST_IDLE_CONNECTIONS,
            "user_agent_extra": http.USER_AGENT,
            "request_checksum_calculation": "when_supported",  # Object Lock refuses an upload with no checksum.
            "response_checksum_validation": "when_required",
            "s3": {"us_east_1_regional_endpoint": "legacy" if wants_global_s3 else "regional"},
        }


def isolated_session() -> botocore.session.Session:
    """Return a session that reads nothing of ~/.aws.

    A step may write those files for its own ends. That must not redirect or break a call of the agent's.
    """
    # botocore describes a setting as (key in the config file, environment variable, default, converter).
    settings: Any = {
        "config_file": (None, None, os.devnull, None),
        "credentials_file": (None, None, os.devnull, None),
        "profile": (None, None, None, None),
    }
    return botocore.session.Session(settings)


def _is_direct_tls(client: Any) -> bool:
    """Tell whether the client speaks TLS to its endpoint, with no proxy between them."""
    address = client.meta.endpoint_url
    proxies = client.meta.config.proxies
    if proxies is None:
        proxies = botocore.utils.get_environ_proxies(address)
    return address.startswith("https://") and not proxies.get("https")


def _screen(request: Any, **event: Any) -> None:
    http.screen(request.url)


def _refuse_short_body(response_dict: Any, operation_model: Any, **event: Any) -> None:
    """urllib3 1.26, which botocore takes on Python 3.9, accepts a body that was cut short."""
    body = response_dict["body"]
    expected_bytes = int(response_dict["headers"].get("content-length", 0))
    has_body = operation_model.http["method"] != "HEAD" and response_dict["status_code"] == 200
    if not has_body or not isinstance(body, bytes):
        return
    if len(body) < expected_bytes:
        raise botocore.exceptions.IncompleteReadError(actual_bytes=len(body), expected_bytes=expected_bytes)


class _CurrentKeys(botocore.credentials.Credentials):
    """Asks for the keys at each signing, so that a client outlasts them."""

    def __init__(self, current: Callable[[], Keys]) -> None:
        super().__init__("", "")
        self._current = current

    def get_frozen_credentials(self) -> botocore.credentials.ReadOnlyCredentials:
        keys = self._current()
        return botocore.credentials.ReadOnlyCredentials(keys.access_key, keys.secret_key, keys.token)


class _Provider(botocore.credentials.CredentialProvider):
    def __init__(self, current: Callable[[], Keys]) -> None:
        self._current = current

    def load(self) -> Any:
        return _CurrentKeys(self._current)


def _new_session(current_keys: Callable[[], Keys] | None, model_folders: list[str]) -> boto3.session.Session:
    if current_keys:
        session = isolated_session()
        resolver = botocore.credentials.CredentialResolver([_Provider(current_keys)])
        session.register_component("credential_provider", resolver)
    else:
        session = botocore.session.Session()

    folders = [*model_folders, botocore.loaders.Loader.BUILTIN_DATA_PATH]
    loader = botocore.loaders.Loader(folders, include_default_search_paths=False)
    session.register_component("data_loader", loader)
    return boto3.session.Session(botocore_session=session)
