"""A process's connection to AWS: its region, its clients and its calls."""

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

LATE_ROLE_SECONDS = 30  # For this long after the agent's start, a missing role may only be late.
OUTAGE_SECONDS = 300  # A call is retried for this long.
OFF_INSTANCE_OUTAGE_SECONDS = 20  # Off an instance, a person is waiting for the answer.
KEYS_BEFORE_CALL_SECONDS = 5
KEYS_WHILE_SIGNING_SECONDS = 2

# Under `--report-only`, the agent's own calls may only read, or upload the evidence. A config's steps are not bound.
_REPORTING_CALLS = ("describe_", "get_", "head_", "list_", "put_object")
_only_reports = threading.Event()


def allow_only_reports() -> None:
    """From now on, refuse each call of this process's own that could change anything but the evidence."""
    _only_reports.set()


class Aws:
    def __init__(
        self, saved_in: Path | None, *, on_instance: bool = True, signer: Keys | str = "", region: str = ""
    ) -> None:
        """Off an instance, IMDS is left to boto3, with the rest of its search for credentials."""
        self.imds = Imds()
        self.instance = Instance(self.imds, saved_in, signer)
        self.on_instance = on_instance
        self._region = region
        self._started_at = time.monotonic()
        self._clients: dict[bool, Clients] = {}
        self._clients_lock = threading.Lock()

    def clients(self, *, for_steps: bool = False) -> Clients:
        with self._clients_lock:
            if for_steps not in self._clients:
                # boto3 is slow to load. One thread loads it, and only in a process that calls AWS.
                from agent.aws.clients import Clients

                current_keys = self._keys_for_signing if self.on_instance else None
                self._clients[for_steps] = Clients(current_keys, for_steps=for_steps)
            return self._clients[for_steps]

    def _keys_for_signing(self) -> Keys:
        return self.instance.keys(Deadline(KEYS_WHILE_SIGNING_SECONDS))

    def region(self, deadline: Deadline) -> str:
        """Return the region for a call that names none."""
        region = self._region or os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        if region:
            return region
        if self.on_instance and not is_disabled():
            return self.own_region(deadline)

        region = self.clients().default_region()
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
        if is_disabled():
            return
        region = self.instance.known_region() or "us-east-1"  # Any region loads the same files.
        for service in SIGNAL_SERVICES:
            self.clients().get(service, region)
        if s3:
            self.clients().get("s3", region)

    def own_region(self, deadline: Deadline) -> str:
        """Return where this instance's group and tags are, whatever AWS_REGION says for the sake of its steps."""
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
        """Make one attempt at a call of the agent's own. The deadline also bounds a body that is read later."""
        if _only_reports.is_set() and not operation.startswith(_REPORTING_CALLS):
            raise AgentError("aws_error", f"{service} {operation} was not called, because of --report-only")

        region = region or self.region(deadline)
        reply_seconds = sockets.CONNECT_SECONDS + http.READ_SECONDS

        route: contextlib.AbstractContextManager[Mapping[str, str] | None] = contextlib.nullcontext()
        if is_signal or service in SIGNAL_SERVICES:
            route = signal_route(service)
        with route as variables:
            client = self.clients().get(service, region, variables)
            return self.send(client, operation, request, deadline, reply_seconds, subject)

    def send(
        self,
        client: Any,
        operation: str,
        request: Mapping[str, Any],
        deadline: Deadline,
        reply_seconds: float,
        subject: str = "",
    ) -> Any:
        """Make one attempt. A reply is given up after `reply_seconds`, so that there is time to try again."""
        # This needs botocore, which must not load before the guard is armed. The client has loaded it by now.
        from agent.aws.refusals import STALE_KEYS, translated

        if self.on_instance:
            self.instance.keys(deadline.at_most(KEYS_BEFORE_CALL_SECONDS))

        service = client.meta.service_model
        model = service.operation_model(client.meta.method_to_api_mapping[operation])
        subject = subject or f"{service.service_name}:{model.name}"
        reply_deadline = deadline.at_most(reply_seconds)
        try:
            with translated(subject, model), sockets.within(reply_deadline):
                reply = getattr(client, operation)(**request)
        except Denied as error:
            if error.answer not in STALE_KEYS:
                raise
            can_renew_keys = self.instance.distrust_keys()
            if not can_renew_keys:
                raise
            raise Transient(error.code, error.message, error.hint, answer=error.answer) from error

        reply_deadline.reset(math.inf)  # The body may be a long download.
        return reply

    def call_patiently(self, service: str, operation: str, deadline: Deadline, **request: Any) -> Any:
        """Retry through an outage, and through the first seconds in which a role has no credentials."""
        self.await_role(deadline)
        outage_seconds = OUTAGE_SECONDS if self.on_instance else OFF_INSTANCE_OUTAGE_SECONDS
        outage_deadline = deadline.at_most(outage_seconds)

        def attempt() -> Any:
            try:
                return self.call(service, operation, outage_deadline, **request)
            except Throttled:
                # Throttling is no outage: in a large launch, our turn comes in the end.
                if self.on_instance:
                    outage_deadline.reset(OUTAGE_SECONDS)
                raise

        return retry(attempt, outage_deadline)

    def await_role(self, deadline: Deadline) -> None:
        """Wait for the role's credentials, which IMDS may not have in the first seconds of a boot."""
        if not self.on_instance:
            return
        outage_deadline = deadline.at_most(OUTAGE_SECONDS)

        def attempt() -> None:
            try:
                self.instance.keys(outage_deadline)
            except NoCredentials as error:
                may_be_late = time.monotonic() - self._started_at <= LATE_ROLE_SECONDS
                if is_disabled() or not may_be_late:
                    raise
                raise Transient(error.code, "the role has no credentials yet", error.hint) from error

        retry(attempt, outage_deadline, longest=2)
