"""The one way out for boto3, IMDS and the web: requests' adapter, on sockets that obey a Deadline."""

from __future__ import annotations

import socket
from typing import Any

import requests
import urllib3

from agent.aws import sockets

CONNECT_SECONDS = 4


class _Connection(urllib3.connection.HTTPConnection):
    def _new_conn(self) -> socket.socket:
        """The method that urllib3's own SOCKS connections override, to the same end."""
        try:
            return sockets.connect(self._dns_host.strip("[]"), self.port, sockets.current_deadline(), CONNECT_SECONDS)
        except OSError as error:
            raise urllib3.exceptions.NewConnectionError(self, str(error)) from error


class _TlsConnection(_Connection, urllib3.connection.HTTPSConnection):
    pass


class _Pool(urllib3.HTTPConnectionPool):
    ConnectionCls = _Connection


class _TlsPool(urllib3.HTTPSConnectionPool):
    ConnectionCls = _TlsConnection


_POOLS = {"http": _Pool, "https": _TlsPool}


class Adapter(requests.adapters.HTTPAdapter):
    """Send inside `sockets.within`. Unlike a session, it knows nothing of .netrc, redirects or the environment."""

    def init_poolmanager(self, *arguments: Any, **options: Any) -> None:
        super().init_poolmanager(*arguments, **options)
        self.poolmanager.pool_classes_by_scheme = _POOLS

    def proxy_manager_for(self, proxy: str, **options: Any) -> Any:
        manager = super().proxy_manager_for(proxy, **options)
        if isinstance(manager, urllib3.ProxyManager):  # a SOCKS manager needs its own pools
            manager.pool_classes_by_scheme = _POOLS
        return manager

    def build_response(self, request: requests.PreparedRequest, raw: Any) -> requests.Response:
        raw.enforce_content_length = True  # or urllib3 1.26 passes a body that was cut short
        return super().build_response(request, raw)
