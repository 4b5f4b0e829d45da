"""Calls CloudFormation. Like cfn-signal's, a call can carry the instance's identity in place of a signature."""

from __future__ import annotations

import base64
import json
import re
from typing import Any, NamedTuple
from urllib.parse import urlencode

from agent.aws import http
from agent.aws.connection import Aws
from agent.aws.instance import Identity, NoCredentials
from agent.aws.routes import signal_route
from agent.deadline import Deadline
from agent.errors import AgentError, Denied, Transient

IDENTITY_SECONDS = 5
LARGEST_REPLY = 4 << 20


class Route(NamedTuple):
    """Where a call goes, and how it proves who is calling."""

    region: str
    signed: bool = False  # Whether keys or a role sign it, in place of the instance's identity.
    or_role: bool = False  # Whether the instance's role is tried when its identity does not work.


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


def resource_detail(reply: Any) -> dict[str, Any]:
    """Unwrap DescribeStackResource's reply. One that did not come through botocore is still in its envelope."""
    envelope = reply.get("DescribeStackResourceResponse", {})
    result = envelope.get("DescribeStackResourceResult", reply)
    return dict(result["StackResourceDetail"])


def call(aws: Aws, route: Route, action: str, deadline: Deadline, **request: Any) -> Any:
    """Make one attempt at a call, by the route's way of proving who is calling."""
    if route.signed:
        aws.await_role(deadline)
        return _call_signed(aws, route, action, deadline, request)

    try:
        return call_as_instance(aws, action, deadline, route.region, **request)
    except AgentError as error:
        if isinstance(error, Denied):
            error.hint = _denial_hint(route, action)
        role_may_help = isinstance(error, Denied) or error.code == "imds_unreachable"
        if not (route.or_role and role_may_help):
            raise
        try:
            return _call_signed(aws, route, action, deadline, request)
        except NoCredentials:
            raise error from None


def call_as_instance(aws: Aws, action: str, deadline: Deadline, region: str = "", **request: str) -> Any:
    """Make one attempt. It needs no IAM, and reaches only the stack that the instance belongs to."""
    # Half of the time is kept for a second attempt, with the role.
    identity_seconds = min(IDENTITY_SECONDS, deadline.remaining() / 2)
    identity = aws.instance.signed_identity(deadline.at_most(identity_seconds))
    region = region or aws.own_region(deadline)

    headers = {"Accept": "application/json", "Authorization": _authorization(identity)}
    query = urlencode({"Action": action, "Version": "2010-05-15", "ContentType": "JSON", **request})
    with signal_route("cloudformation") as variables:
        endpoint = aws.endpoint("cloudformation", deadline, region, variables)
        url = f"{endpoint.rstrip('/')}/?{query}"
        with http.request("GET", url, deadline, headers=headers, variables=variables) as response:
            body = http.read_body(response, deadline, LARGEST_REPLY)
    return _parse_reply(action, response.status_code, body)


def _call_signed(aws: Aws, route: Route, action: str, deadline: Deadline, request: dict[str, Any]) -> Any:
    snake_case_action = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", action).lower()
    return aws.call("cloudformation", snake_case_action, deadline, region=route.region, **request)


def _denial_hint(route: Route, action: str) -> str:
    hint = f"an instance reaches only its own stack, unless it has cloudformation:{action}"
    if not route.or_role:
        hint += " and --role names its role"
    return hint


def _authorization(identity: Identity) -> str:
    document = base64.b64encode(identity.document.rstrip().encode()).decode()
    signature = "".join(identity.signature.split())
    return f"CFN_V1 {document}:{signature}"


def _parse_reply(action: str, status: int, body: bytes) -> dict[str, Any]:
    subject = f"cloudformation:{action}"
    try:
        reply = dict(json.loads(body or "{}"))
    except (ValueError, TypeError):
        # A proxy's own page is no proof that CloudFormation has heard.
        if status == 200 and action.encode() not in body:
            raise Transient("aws_error", f"{subject}: the reply is not from AWS") from None
        reply = {}
    if status == 200:
        return reply

    # This needs botocore, which must not load before the guard is armed. `Aws.endpoint` has loaded it by now.
    from agent.aws.refusals import refusal_error

    error = reply.get("Error") or {}
    raise refusal_error(subject, status, error.get("Code", ""), error.get("Message", ""))
