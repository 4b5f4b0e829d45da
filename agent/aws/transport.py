"""Sends botocore's requests, in place of its own connections, which no deadline can reach."""

from __future__ import annotations

from typing import Any

import botocore.awsrequest
import botocore.exceptions
import botocore.utils
import requests

from agent.aws import http, sockets
from agent.aws.adapter import Adapter

MOST_CONNECTIONS = 64


class Transport:
    def __init__(self, endpoint: str) -> None:
        self._adapter = Adapter(pool_maxsize=MOST_CONNECTIONS)
        self._proxies = botocore.utils.get_environ_proxies(endpoint)
        self._proxies.pop("all", None)  # requests would obey ALL_PROXY, which boto3 and the AWS CLI do not

    def send(self, request: Any, **event: Any) -> botocore.awsrequest.AWSResponse:
        prepared = requests.PreparedRequest()
        prepared.method, prepared.url, prepared.body = request.method, request.url, request.body
        prepared.headers = requests.structures.CaseInsensitiveDict(request.headers)
        prepared.headers.pop("Expect", None)  # this adapter does not wait for a 100 Continue
        deadline = sockets.current_deadline()
        try:
            response = http.send(self._adapter, prepared, deadline, self._proxies, http.READ_SECONDS)
        except OSError as error:
            raise botocore.exceptions.HTTPClientError(error=error) from error
        raw: Any = response.raw
        reply = botocore.awsrequest.AWSResponse(request.url, raw.status, raw.headers, raw)
        if not request.stream_output or response.status_code >= 300:
            with http.reading(response, deadline):
                _ = reply.content
        return reply
