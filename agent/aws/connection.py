"""One process's way to AWS."""

from __future__ import annotations

import contextlib
import math
import os
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agent.aws import http, sockets
from agent.aws.imds import Imds, is_disabled
from agent.aws.instance import Instance, Keys, NoCredentials
from agent.aws.routes import SIGNAL_SERVICES, signal_route
from agent.deadline import Deadline
from agent.errors import AgentError, Denied, Throttled, Transient
from agent.retry import retry

if TYPE_CHECKING:
    from agent.aws.clients import Clients

# How long after the agent's start a missing role may still be a late one.
LATE_ROLE_SECONDS = 30
OUTAGE_SECONDS = 300


class Aws:
    def __init__(
        self, saved_in: Path | None, *, on_instance: bool = True, signer: Keys | str = "", region: str = ""
    ) -> None:
        """Off an instance, IMDS is left to boto3, with the rest of its search for credentials."""
        self.imds = Imds()
        self.instance = Instance(self.imds, saved_in, signer)
        self.on_instance, self._region = on_instance, region
        self._began = time.monotonic()
        self._clients: dict[bool, Clients] = {}
        self._loading = threading.Lock()

    def clients(self, *, for_steps: bool = False) -> Clients:
        """boto3 is imported here, by one thread, and only by the processes that need it."""
        with self._loading:
            if for_steps not in self._clients:
                from agent.aws.clients import Clients

                current_keys = (lambda: self.instance.keys(Deadline(2))) if self.on_instance else None
                self._clients[for_steps] = Clients(current_keys, for_steps=for_steps)
            return self._clients[for_steps]

    def region(self, deadline: Deadline) -> str:
        region = self._region or os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        if not region and self.on_instance and not is_disabled():
            return self.instance.identity(deadline).facts()["region"]
        region = region or self.clients().default_region()
        if not region:
            raise AgentError("aws_error", "no AWS region is known", "set AWS_REGION")
        return region

    def endpoint(
        self, service: str, deadline: Deadline, region: str = "", variables: Mapping[str, str] | None = None
    ) -> str:
        client = self.clients().get(service, region or self.region(deadline), variables)
        return str(client.meta.endpoint_url)

    def load_signal_clients(self, *, s3: bool) -> None:
        """Read now all that a signal will need: a step may fill the memory, or delete our site-packages."""
        if not is_disabled():
            region = self.instance.known_region() or "us-east-1"  # any region loads the same files
            for service in SIGNAL_SERVICES:
                self.clients().get(service, region)
            if s3:
                self.clients().get("s3", region)

    def own_region(self, deadline: Deadline) -> str:
        """Where this instance's group and tags are, whatever AWS_REGION says for the sake of its steps."""
        return self.instance.identity(deadline).facts()["region"]

    def call(
        self,
        service: str,
        operation: str,
        deadline: Deadline,
        *,
        region: str = "",
        subject: str = "",
        is_signal: bool = False,
        **request: Any,
    ) -> Any:
        """One attempt at a call of the agent's own. The deadline also bounds a body that is read from the reply."""
        region = region or self.region(deadline)
        is_signal = is_signal or service in SIGNAL_SERVICES
        with signal_route(service) if is_signal else contextlib.nullcontext() as variables:
            client = self.clients().get(service, region, variables)
            return self.send(client, operation, request, deadline, sockets.CONNECT_SECONDS + http.READ_SECONDS, subject)

    def send(
        self,
        client: Any,
        operation: str,
        request: Mapping[str, Any],
        deadline: Deadline,
        reply_seconds: float,
        subject: str = "",
    ) -> Any:
        """One attempt. A reply that has not come in `reply_seconds` is given up, while there is time to try again."""
        from agent.aws.refusals import STALE_KEYS, translated

        if self.on_instance:
            self.instance.keys(deadline.at_most(5))
        service = client.meta.service_model
        model = service.operation_model(client.meta.method_to_api_mapping[operation])
        bound = deadline.at_most(reply_seconds)
        try:
            with translated(subject or f"{service.service_name}:{model.name}", model), sockets.within(bound):
                reply = getattr(client, operation)(**request)
        except Denied as error:
            if error.answer in STALE_KEYS and self.instance.distrust_keys():
                raise Transient(error.code, error.message, error.hint, answer=error.answer) from error
            raise
        bound.reset(math.inf)  # the body may be a long download
        return reply

    def call_patiently(self, service: str, operation: str, deadline: Deadline, **request: Any) -> Any:
        """Retry through an outage, and through the first seconds in which a role has no credentials."""

        def attempt() -> Any:
            try:
                return self.call(service, operation, bound, **request)
            except Throttled:
                if self.on_instance:  # that is no outage: in a large launch, our turn comes in the end
                    bound.reset(OUTAGE_SECONDS)
                raise

        self.await_role(deadline)
        bound = deadline.at_most(OUTAGE_SECONDS if self.on_instance else 20)
        return retry(attempt, bound)

    def await_role(self, deadline: Deadline) -> None:
        def look() -> None:
            try:
                self.instance.keys(bound)
            except NoCredentials as error:
                if is_disabled() or time.monotonic() - self._began > LATE_ROLE_SECONDS:
                    raise
                raise Transient(error.code, "the role has no credentials yet", error.hint) from error

        if self.on_instance:
            bound = deadline.at_most(OUTAGE_SECONDS)
            retry(look, bound, longest=2)
