"""CloudFormation calls. They can carry the instance's identity instead of a role's signature, as cfn-signal's do."""

from __future__ import annotations

import base64
import json
import re
from typing import Any, NamedTuple
from urllib.parse import urlencode

from agent.aws import http
from agent.aws.connection import Aws
from agent.aws.instance import NoCredentials
from agent.aws.routes import signal_route
from agent.deadline import Deadline
from agent.errors import AgentError, Denied, Transient


class Route(NamedTuple):
    region: str
    signed: bool = False  # by keys or a role, in place of the instance's identity
    or_role: bool = False  # whether the instance's role is tried when its identity does not work


def signal_resource(
    aws: Aws, route: Route, stack: str, resource: str, unique_id: str, status: str, deadline: Deadline
) -> None:
    call(
        aws,
        route,
        "SignalResource",
        deadline,
        StackName=stack,
        LogicalResourceId=resource,
        UniqueId=unique_id,
        Status=status,
    )


def call(aws: Aws, route: Route, action: str, deadline: Deadline, **request: Any) -> Any:
    """One attempt."""

    def signed() -> Any:
        operation = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", action).lower()
        return aws.call("cloudformation", operation, deadline, region=route.region, **request)

    if route.signed:
        aws.await_role(deadline)
        return signed()
    try:
        return call_as_instance(aws, action, deadline, route.region, **request)
    except AgentError as error:
        if isinstance(error, Denied):
            error.hint = f"an instance reaches only its own stack, unless it has cloudformation:{action}"
            error.hint += "" if route.or_role else " and --role names its role"
        if not route.or_role or not (isinstance(error, Denied) or error.code == "imds_unreachable"):
            raise
        try:
            return signed()
        except NoCredentials:
            raise error from None


def call_as_instance(aws: Aws, action: str, deadline: Deadline, region: str = "", **request: str) -> Any:
    """One attempt. Needs no IAM, and reaches only the stack that the instance belongs to."""
    identity = aws.instance.signed_identity(
        deadline.at_most(min(5, deadline.remaining() / 2))
    )  # the role needs time too
    region = region or aws.own_region(deadline)
    document = base64.b64encode(identity.document.rstrip().encode()).decode()
    headers = {
        "Accept": "application/json",
        "Authorization": f"CFN_V1 {document}:{''.join(identity.signature.split())}",
    }
    query = urlencode({"Action": action, "Version": "2010-05-15", "ContentType": "JSON", **request})
    with signal_route("cloudformation") as variables:
        endpoint = aws.endpoint("cloudformation", deadline, region, variables)
        url = f"{endpoint.rstrip('/')}/?{query}"
        with http.request("GET", url, deadline, headers=headers, variables=variables) as response:
            body = http.read_body(response, deadline, 4 << 20)
    try:
        reply = dict(json.loads(body or "{}"))
    except (ValueError, TypeError):
        if response.status_code == 200 and action.encode() not in body:  # a proxy's page is no receipt
            raise Transient("aws_error", f"cloudformation:{action}: the reply is not from AWS") from None
        reply = {}
    if response.status_code != 200:
        from agent.aws.refusals import refusal_error  # it needs botocore, which `aws.endpoint` has loaded

        error = reply.get("Error") or {}
        subject = f"cloudformation:{action}"
        raise refusal_error(subject, response.status_code, error.get("Code", ""), error.get("Message", ""))
    return reply
