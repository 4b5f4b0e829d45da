"""boto3's clients, set to make one attempt a call."""

from __future__ import annotations

import os
from typing import Any, Callable

import boto3.session
import botocore.config
import botocore.credentials
import botocore.loaders
import botocore.session

from agent.aws import http
from agent.aws.instance import Keys
from agent.aws.model_files import read_model
from agent.aws.transport import Transport


class _CurrentKeys(botocore.credentials.Credentials):
    def __init__(self, current: Callable[[], Keys]) -> None:
        super().__init__("", "")
        self._current = current

    def get_frozen_credentials(self) -> botocore.credentials.ReadOnlyCredentials:
        return botocore.credentials.ReadOnlyCredentials(*self._current()[:3])


class _Provider(botocore.credentials.CredentialProvider):
    def __init__(self, current: Callable[[], Keys]) -> None:
        self._current = current

    def load(self) -> Any:
        return _CurrentKeys(self._current)


class _SlimFiles(botocore.loaders.JSONFileLoader):
    def load_file(self, file_path: str) -> Any:
        return read_model(file_path)


class _SlimLoader(botocore.loaders.Loader):
    def list_available_services(self, type_name: str) -> list[str]:
        """botocore's own looks into each of some 400 folders, twice, only to word an error."""
        return os.listdir(self.BUILTIN_DATA_PATH)


def new_session(current_keys: Callable[[], Keys] | None, *, slim: bool) -> boto3.session.Session:
    """Without a source of keys, boto3 finds them as it would on a laptop."""
    if current_keys:
        # A step may write ~/.aws for its own ends. That must not redirect or break a signal.
        unset: Any = dict.fromkeys(("config_file", "credentials_file"), (None, None, os.devnull, None))
        core = botocore.session.Session({**unset, "profile": (None, None, None, None)})
        resolver = botocore.credentials.CredentialResolver([_Provider(current_keys)])
        core.register_component("credential_provider", resolver)
    else:
        core = botocore.session.Session()
    folders = [botocore.loaders.Loader.BUILTIN_DATA_PATH]
    loader, files = (_SlimLoader, _SlimFiles()) if slim else (botocore.loaders.Loader, None)
    core.register_component("data_loader", loader(folders, files, include_default_search_paths=False))
    return boto3.session.Session(botocore_session=core)


class BotoClient:
    def __init__(self, session: Any, service: str, region: str) -> None:
        is_global = os.environ.get("AWS_S3_US_EAST_1_REGIONAL_ENDPOINT") == "legacy"
        config = botocore.config.Config(
            retries={"total_max_attempts": 1, "mode": "standard"},
            user_agent_extra=http.USER_AGENT,
            request_checksum_calculation="when_supported",  # Object Lock refuses an upload with none
            response_checksum_validation="when_required",
            # botocore's default there is s3.amazonaws.com, which an interface endpoint does not serve.
            s3={"us_east_1_regional_endpoint": "legacy" if is_global else "regional"},
        )
        self._client = session.client(service, region_name=region, config=config, verify=http.ca_bundle())
        self.endpoint: str = self._client.meta.endpoint_url
        self._client.meta.events.register("before-send", Transport(self.endpoint).send)

    def api_name(self, operation: str) -> str:
        return str(self._client.meta.method_to_api_mapping[operation])

    def call(self, operation: str, parameters: dict[str, Any]) -> Any:
        return getattr(self._client, operation)(**parameters)
