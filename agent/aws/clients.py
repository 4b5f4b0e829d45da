"""Chooses each service's client: one that is quick to load, or else boto3's own, as it comes."""

from __future__ import annotations

import os
import threading
from typing import Any, Callable, Protocol

from agent.aws.instance import Keys
from agent.aws.refusals import translated
from agent.logs import log
from agent.state.request import agent_environment

SIGNAL_SERVICES = ("autoscaling", "cloudformation", "ec2")


class Client(Protocol):
    endpoint: str

    def api_name(self, operation: str) -> str: ...

    def call(self, operation: str, parameters: dict[str, Any]) -> Any: ...


class Clients:
    def __init__(self, current_keys: Callable[[], Keys] | None) -> None:
        """Without a source of keys, boto3 finds them as it would on a laptop."""
        self._current_keys = current_keys
        self._made: dict[object, Client] = {}
        self._sessions: dict[bool, Any] = {}
        self._services: dict[str, Any] = {}
        self._lock = threading.Lock()

    def get(self, service: str, region: str, *, stock: bool = False) -> Client:
        # A client fixes its proxy and endpoint when it is made, and the config's `env` may change them.
        key = (service, region, stock, *sorted(agent_environment(os.environ).items()))
        with self._lock, translated(service):
            if key not in self._made:
                quick = None if stock else self._quick(service, region)
                self._made[key] = quick or self._from_boto3(service, region, slim=False)
            return self._made[key]

    def default_region(self) -> str | None:
        with self._lock, translated("AWS settings"):
            region: str | None = self._session(slim=False).region_name
        return region

    def _quick(self, service: str, region: str) -> Client | None:
        """These lean on parts of botocore that it does not promise to keep, so any error means only: not this way."""
        if not self._current_keys:
            return None
        try:
            if service not in SIGNAL_SERVICES:
                return self._from_boto3(service, region, slim=True)
            from agent.aws.query import QueryClient, QueryService

            if service not in self._services:
                self._services[service] = QueryService(service)
            return QueryClient(self._services[service], region, self._current_keys)
        except Exception:
            log.debug("using_stock_client", service=service, exc_info=True)
            return None

    def _from_boto3(self, service: str, region: str, *, slim: bool) -> Client:
        from agent.aws.sessions import BotoClient

        return BotoClient(self._session(slim=slim), service, region)

    def _session(self, *, slim: bool) -> Any:
        from agent.aws.sessions import new_session

        if slim not in self._sessions:
            self._sessions[slim] = new_session(self._current_keys, slim=slim)
        return self._sessions[slim]
