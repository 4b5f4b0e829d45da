"""CloudFormation calls that carry the instance's identity instead of a role's signature, as cfn-signal's do."""

from __future__ import annotations

import base64
import json
from typing import Any
from urllib.parse import urlencode

from agent.aws import http
from agent.aws.connection import Aws
from agent.deadline import Deadline
from agent.errors import Transient


def call_as_instance(aws: Aws, action: str, deadline: Deadline, endpoint: str = "", **request: str) -> Any:
    """One attempt. Needs no IAM, and reaches only the stack that the instance belongs to."""
    identity = aws.instance.signed_identity(deadline.at_most(5))
    endpoint = endpoint or aws.client("cloudformation", deadline, aws.own_region(deadline)).meta.endpoint_url
    from agent.aws.clients import refusal_error

    document = base64.b64encode(identity.document.rstrip().encode()).decode()
    headers = {
        "Accept": "application/json",
        "Authorization": f"CFN_V1 {document}:{''.join(identity.signature.split())}",
    }
    query = urlencode({"Action": action, "Version": "2010-05-15", "ContentType": "JSON", **request})
    with http.request("GET", f"{endpoint.rstrip('/')}/?{query}", deadline, headers=headers) as response:
        body = http.read_body(response, deadline, 4 << 20)
    try:
        reply = dict(json.loads(body or "{}"))
    except (ValueError, TypeError):
        if response.status_code == 200 and action.encode() not in body:  # a proxy's page is no receipt
            raise Transient("aws_error", f"cloudformation:{action}: the reply is not from AWS") from None
        reply = {}
    if response.status_code != 200:
        error = reply.get("Error") or {}
        subject = f"cloudformation:{action}"
        raise refusal_error(subject, response.status_code, error.get("Code", ""), error.get("Message", ""))
    return reply
