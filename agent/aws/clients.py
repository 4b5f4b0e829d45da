"""boto3 clients that make one attempt a call, and their failures as the agent's own errors."""

from __future__ import annotations

import contextlib
import datetime
import email.utils
import functools
import gzip
import json
import os
import threading
import time
from collections.abc import Iterator
from typing import Any, Callable

import boto3.session
import botocore.auth
import botocore.awsrequest
import botocore.config
import botocore.credentials
import botocore.exceptions as boto_errors
import botocore.loaders
import botocore.parsers
import botocore.session
import botocore.utils
import requests

from agent.aws import http, sockets
from agent.aws.adapter import Adapter
from agent.aws.instance import Keys
from agent.errors import AgentError, Denied, Missing, Throttled, Transient
from agent.state.request import agent_environment

MOST_CONNECTIONS = 64
# EC2's whole model costs 30 MB and a quarter of a second to load. Ours describes the one call that we make.
_MODELS = os.path.join(os.path.dirname(__file__), "models")
# The last four are for a laptop's credentials.
_SERVICES = {
    "autoscaling",
    "cloudformation",
    "ec2",
    "s3",
    "secretsmanager",
    "ssm",
    "sts",
    "portal.sso",
    "oidc",
    "signin",
}
STALE_KEYS = {
    *("ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired", "InvalidToken", "RequestExpired"),
    *("InvalidClientTokenId", "InvalidAccessKeyId", "UnrecognizedClientException", "AuthFailure"),
}
_THROTTLES = {
    *("Throttling", "ThrottlingException", "RequestLimitExceeded", "TooManyRequestsException"),
    *("RequestThrottled", "SlowDown"),
}
_PASSING = {"RequestTimeout", "ResourceContention"}
_DENIALS = {"AccessDenied", "AccessDeniedException", "UnauthorizedOperation"}
_ABSENCES = {"ParameterNotFound", "ParameterVersionNotFound", "ResourceNotFoundException"}
_TRANSPORT_ERRORS = (
    boto_errors.ConnectionError,
    boto_errors.HTTPClientError,
    boto_errors.IncompleteReadError,
    botocore.parsers.ResponseParserError,
    *http.NETWORK_ERRORS,
)


class _AwsClock:
    """Signs by AWS's clock once a refusal has shown ours to be wrong. botocore has no setting for that."""

    ahead = 0.0

    def _modify_request_before_signing(self, request: Any) -> None:
        now = datetime.datetime.fromtimestamp(time.time() + _AwsClock.ahead, datetime.timezone.utc)
        request.context["timestamp"] = now.strftime("%Y%m%dT%H%M%SZ")
        super()._modify_request_before_signing(request)  # type: ignore[misc]

    @classmethod
    def learn(cls, date: str) -> bool:
        """Tells whether the refused request was signed with a time that was off."""
        with contextlib.suppress(TypeError, ValueError):
            ahead = email.utils.parsedate_to_datetime(date).timestamp() - time.time()
            if abs(ahead - cls.ahead) > 120:
                cls.ahead = ahead
                return True
        return False


for _name in ("v4", "s3v4"):
    _signers: Any = botocore.auth.AUTH_TYPE_MAPS
    _signers[_name] = type(_signers[_name].__name__, (_AwsClock, _signers[_name]), {})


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


class _ModelFiles(botocore.loaders.JSONFileLoader):
    def load_file(self, file_path: str) -> Any:
        """As plain dicts, which load in half the time of botocore's OrderedDicts and take half the memory."""
        for suffix, opener in ((".json", open), (".json.gz", gzip.open)):
            if os.path.isfile(file_path + suffix):
                with opener(file_path + suffix, "rb") as file:
                    return _trimmed(json.loads(file.read()))
        return None


def _trimmed(model: Any) -> Any:
    """The guard keeps these for a whole run, so it drops the prose, and the endpoints of 300 other services."""
    for partition in model.get("partitions", ()):
        if "services" in partition:
            partition["services"] = {name: value for name, value in partition["services"].items() if name in _SERVICES}
    for part in (*model.get("shapes", {}).values(), *model.get("operations", {}).values()):
        for described in (part, *part.get("members", {}).values()):
            described.pop("documentation", None)
    return model


class _Models(botocore.loaders.Loader):
    FILE_LOADER_CLASS = _ModelFiles

    def list_available_services(self, type_name: str) -> list[str]:
        """botocore's own looks into each of some 400 folders, twice, only to word an error."""
        return os.listdir(self.BUILTIN_DATA_PATH)


class Clients:
    def __init__(self, current_keys: Callable[[], Keys] | None, *, whole: bool = False) -> None:
        """Without a source of keys, boto3 finds them as it would on a laptop. `whole` takes botocore's own models."""
        if current_keys:
            # A step may write ~/.aws for its own ends. That must not redirect or break a signal.
            unset: Any = dict.fromkeys(("config_file", "credentials_file"), (None, None, os.devnull, None))
            core = botocore.session.Session({**unset, "profile": (None, None, None, None)})
            resolver = botocore.credentials.CredentialResolver([_Provider(current_keys)])
            core.register_component("credential_provider", resolver)
        else:
            core = botocore.session.Session()
        folders = [_Models.BUILTIN_DATA_PATH] if whole else [_MODELS, _Models.BUILTIN_DATA_PATH]
        loader = botocore.loaders.Loader if whole else _Models
        core.register_component("data_loader", loader(folders, include_default_search_paths=False))
        with translated("AWS settings"):
            self.session = boto3.session.Session(botocore_session=core)
        self._made: dict[object, Any] = {}
        self._lock = threading.Lock()
        self._adapter = Adapter(pool_maxsize=MOST_CONNECTIONS)

    def get(self, service: str, region: str) -> Any:
        # A client fixes its proxy and endpoint when it is made, and the config's `env` may change them.
        key = (service, region, *sorted(agent_environment(os.environ).items()))
        with self._lock, translated(service):
            if key not in self._made:
                config = botocore.config.Config(
                    retries={"total_max_attempts": 1, "mode": "standard"},
                    user_agent_extra=http.USER_AGENT,
                    request_checksum_calculation="when_supported",  # Object Lock refuses an upload with none
                    response_checksum_validation="when_required",
                    # botocore's default there is s3.amazonaws.com, which an interface endpoint does not serve.
                    s3={"us_east_1_regional_endpoint": "legacy" if _wants_global_s3() else "regional"},
                )
                make: Any = self.session.client
                client = make(service, region_name=region, config=config, verify=http.ca_bundle())
                proxies = botocore.utils.get_environ_proxies(client.meta.endpoint_url)
                proxies.pop("all", None)  # requests would obey ALL_PROXY, which boto3 and the AWS CLI do not
                client.meta.events.register("before-send", functools.partial(self._send, proxies))
                self._made[key] = client
            return self._made[key]

    def _send(self, proxies: dict[str, str], request: Any, **event: Any) -> botocore.awsrequest.AWSResponse:
        """In place of botocore's own connections, which no deadline can reach."""
        prepared = requests.PreparedRequest()
        prepared.method, prepared.url, prepared.body = request.method, request.url, request.body
        prepared.headers = requests.structures.CaseInsensitiveDict(request.headers)
        prepared.headers.pop("Expect", None)  # this adapter does not wait for a 100 Continue
        deadline = sockets.current_deadline()
        try:
            response = http.send(self._adapter, prepared, deadline, proxies, http.READ_SECONDS)
        except OSError as error:
            raise boto_errors.HTTPClientError(error=error) from error
        raw: Any = response.raw
        reply = botocore.awsrequest.AWSResponse(request.url, raw.status, raw.headers, raw)
        if not request.stream_output or response.status_code >= 300:
            with http.reading(response, deadline):
                _ = reply.content
        return reply


def _wants_global_s3() -> bool:
    return os.environ.get("AWS_S3_US_EAST_1_REGIONAL_ENDPOINT") == "legacy"


@contextlib.contextmanager
def translated(subject: str) -> Iterator[None]:
    try:
        yield
    except boto_errors.ClientError as error:
        reply: Any = error.response
        answer, said = (reply.get("Error", {}).get(key) or "" for key in ("Code", "Message"))
        status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        date = reply.get("ResponseMetadata", {}).get("HTTPHeaders", {}).get("date", "")
        refusal = refusal_error(subject, status, answer, said)
        skewed = "Signature" in answer or answer in (
            "RequestTimeTooSkewed",
            "RequestExpired",
            "AuthFailure",
            "403",
        )
        if skewed and (_AwsClock.learn(date) or answer == "RequestTimeTooSkewed"):
            refusal = Transient("aws_error", refusal.message, "check the clock", answer=answer)
        raise refusal from error
    except _TRANSPORT_ERRORS as error:
        raise http.network_error(error, subject) from error
    except boto_errors.NoCredentialsError as error:
        raise Denied("no_credentials", f"{subject}: no AWS credentials", "log in, or set AWS_PROFILE") from error
    except (boto_errors.BotoCoreError, ValueError) as error:
        raise AgentError("aws_error", f"{subject}: {' '.join(str(error).split())}") from error


def refusal_error(subject: str, status: int, answer: str, said: str) -> AgentError:
    message = ": ".join(filter(None, (subject, answer or f"HTTP {status}", said)))
    busy = "AWS was busy or down for too long; try again"
    if answer in _THROTTLES or status == 429:
        return Throttled("aws_error", message, busy, answer=answer)
    if answer in _PASSING or status == 408 or status >= 500:
        return Transient("aws_error", message, busy, answer=answer)
    if answer in _DENIALS or answer in STALE_KEYS or status in (401, 403):
        hint = "`bootstrap-agent policy CONFIG` prints what the instance's role needs"
        if answer in STALE_KEYS or answer == "SignatureDoesNotMatch":
            hint = "check that the credentials are right and have not expired: AWS_ACCESS_KEY_ID hides a role's"
        return Denied("access_denied", message, hint, answer=answer)
    if answer in _ABSENCES or status == 404:
        return Missing("not_found", message, "check the name and the region", answer=answer)
    return AgentError("aws_error", message, answer=answer)
