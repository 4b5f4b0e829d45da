"""The few calls that a signal needs, by botocore's models, endpoint rules, serializer, signer and parser.

A boto3 client is made of the same parts, but loads 120 more files on the way, in both the runner and the guard.
"""

from __future__ import annotations

import os
from types import SimpleNamespace
from typing import Any, Callable

import botocore
import botocore.auth
import botocore.awsrequest
import botocore.endpoint_provider
import botocore.exceptions
import botocore.model
import botocore.parsers
import botocore.serialize
import botocore.utils

from agent.aws import http
from agent.aws.instance import Keys
from agent.aws.model_files import read_model
from agent.aws.transport import Transport

_DATA = os.path.join(os.path.dirname(botocore.__file__), "data")
# EC2's whole model costs 30 MB and a quarter of a second to load. Ours describes the one call that we make.
_OUR_DATA = os.path.join(os.path.dirname(__file__), "models")
# Each service's folder, and a call that needs no parameter.
_SERVICES = {
    "autoscaling": ("autoscaling/2011-01-01", "describe_auto_scaling_instances"),
    "cloudformation": ("cloudformation/2010-05-15", "describe_stacks"),
    "ec2": ("ec2/2016-11-15", "describe_tags"),
}
_ERROR = b"<Error><Code>Throttling</Code></Error>"
_REFUSAL = b"<Response>%s<Errors>%s</Errors></Response>" % (_ERROR, _ERROR)  # EC2 words it the second way


class QueryService:
    """Its files are read once: a later client, for another region or proxy, may be made with site-packages gone."""

    def __init__(self, name: str) -> None:
        folder, self.harmless_call = _SERVICES[name]
        model = read_model(f"{_OUR_DATA}/{folder}/service-2") or read_model(f"{_DATA}/{folder}/service-2")
        self.model: Any = botocore.model.ServiceModel(model, name)
        self.operations = {operation.lower(): operation for operation in self.model.operation_names}
        rules = read_model(f"{_DATA}/{folder}/endpoint-rule-set-1")
        self._rules: Any = botocore.endpoint_provider.EndpointProvider(rules, read_model(f"{_DATA}/partitions"))

    def endpoint(self, region: str) -> str:
        botocore.utils.validate_region_name(region)
        own = "AWS_ENDPOINT_URL_" + self.model.service_id.upper().replace(" ", "_")
        given = os.environ.get(own) or os.environ.get("AWS_ENDPOINT_URL")
        if given and not _is_set("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS"):
            if not (botocore.utils.is_valid_endpoint_url(given) or botocore.utils.is_valid_ipv6_endpoint_url(given)):
                raise ValueError("boto3 will word the error")
            return given
        kind = {"UseFIPS": _is_set("AWS_USE_FIPS_ENDPOINT"), "UseDualStack": _is_set("AWS_USE_DUALSTACK_ENDPOINT")}
        found = self._rules.resolve_endpoint(Region=region, **kind)
        if found.properties or found.headers or "fips" in region:
            raise ValueError("this endpoint needs more than an address")
        return str(found.url)


class QueryClient:
    def __init__(self, service: QueryService, region: str, current_keys: Callable[[], Keys]) -> None:
        """It rehearses a call, so that a botocore that has changed shows now, while boto3 can still be loaded."""
        self._service, self._region, self._current_keys = service, region, current_keys
        self.endpoint = service.endpoint(region)
        self._transport = Transport(self.endpoint)
        model = service.model.operation_model(self.api_name(service.harmless_call))
        request = self._signed(model, {}, Keys("rehearsal", "rehearsal", "rehearsal"))
        refusal = self._parsed(model, 400, {}, _REFUSAL)
        if "Authorization" not in request.headers or refusal["Error"]["Code"] != "Throttling":
            raise ValueError("botocore has changed")

    def api_name(self, operation: str) -> str:
        return str(self._service.operations[operation.replace("_", "")])

    def call(self, operation: str, parameters: dict[str, Any]) -> Any:
        model = self._service.model.operation_model(self.api_name(operation))
        reply = self._transport.send(self._signed(model, parameters, self._current_keys()))
        parsed = self._parsed(model, reply.status_code, reply.headers, reply.content)
        if reply.status_code >= 300:
            raise botocore.exceptions.ClientError(parsed, model.name)
        return parsed

    def _signed(self, model: Any, parameters: dict[str, Any], keys: Keys) -> Any:
        service = self._service.model
        fields = botocore.serialize.create_serializer(service.protocol).serialize_to_request(parameters, model)
        botocore.awsrequest.prepare_request_dict(fields, self.endpoint, user_agent=http.USER_AGENT)
        request = botocore.awsrequest.create_request_object(fields)
        signer: Any = botocore.auth.AUTH_TYPE_MAPS["v4"]
        signer(SimpleNamespace(**keys._asdict()), service.signing_name, self._region).add_auth(request)
        return request.prepare()

    def _parsed(self, model: Any, status: int, headers: Any, body: bytes) -> Any:
        parser = botocore.parsers.create_parser(self._service.model.protocol)
        return parser.parse({"status_code": status, "headers": headers, "body": body}, model.output_shape)


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() == "true"
