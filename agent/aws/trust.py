"""Connections to S3 that share one reading of the bundle of trusted certificates.

botocore has the bundle read again for each connection, and takes no TLS context from its caller.
With OpenSSL 3.0, a reading costs as much CPU as tens of megabytes of download do.
"""

from __future__ import annotations

import os
import threading
from typing import Any
from urllib.parse import urlsplit

import botocore.exceptions
import botocore.httpsession
import urllib3
from botocore.awsrequest import AWSPreparedRequest, AWSResponse


class GetSender:
    """Sends a client's GET requests in its place. The client still signs each request, and parses the reply."""

    def __init__(self, trust: Any, config: Any) -> None:
        """`trust` and `config` are those that the client was made with."""
        self._bundle = str(botocore.httpsession.get_cert_path(trust))
        self._bundle_as_read: object = None
        self._lock = threading.Lock()

        # This is botocore's kind of context, so that a GET accepts the same servers as any other call.
        self._context = botocore.httpsession.create_urllib3_context()
        self._pools = urllib3.PoolManager(
            ssl_context=self._context,
            cert_reqs="CERT_REQUIRED",
            maxsize=config.max_pool_connections,
            timeout=urllib3.Timeout(connect=config.connect_timeout, read=config.read_timeout),
        )

    def send(self, request: AWSPreparedRequest, **event: Any) -> AWSResponse | None:
        """Handle the event `before-send`. None leaves the request to botocore."""
        if request.method != "GET":
            return None

        try:
            self._read_bundle_if_changed()
        except OSError as error:
            raise botocore.exceptions.SSLError(endpoint_url=request.url, error=error) from error

        # Given a whole URL, urllib3 would resolve a `..` in it, which in a key is only text.
        url = urlsplit(request.url)
        target = url.path or "/"
        if url.query:
            target += f"?{url.query}"

        pool = self._pools.connection_from_url(request.url)
        reply: Any = pool.urlopen(
            "GET",
            target,
            headers=dict(request.headers),
            retries=False,
            preload_content=False,
            decode_content=False,
            enforce_content_length=False,  # botocore checks the length.
        )
        return AWSResponse(request.url, reply.status, reply.headers, reply)

    def _read_bundle_if_changed(self) -> None:
        """A step may add a certificate to the bundle."""
        with self._lock:
            status = os.stat(self._bundle)
            bundle_now = (status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns)
            if bundle_now != self._bundle_as_read:
                self._context.load_verify_locations(self._bundle)
                self._bundle_as_read = bundle_now
