"""One process's way to AWS."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agent.aws import sockets
from agent.aws.imds import Imds, is_disabled
from agent.aws.instance import Instance, Keys, NoCredentials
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
        self._clients: Clients | None = None
        self._loading = threading.Lock()

    def clients(self) -> Clients:
        """botocore is imported here, by one thread, and only by the processes that need it."""
        with self._loading:
            if not self._clients:
                from agent.aws.clients import Clients

                self._clients = Clients((lambda: self.instance.keys(Deadline(2))) if self.on_instance else None)
            return self._clients

    def region(self, deadline: Deadline) -> str:
        region = self._region or os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        if not region and self.on_instance and not is_disabled():
            return self.instance.identity(deadline).facts()["region"]
        region = region or self.clients().default_region()
        if not region:
            raise AgentError("aws_error", "no AWS region is known", "set AWS_REGION")
        return region

    def endpoint(self, service: str, deadline: Deadline, region: str = "") -> str:
        return self.clients().get(service, region or self.region(deadline)).endpoint

    def load_signal_clients(self, *, s3: bool) -> None:
        """Read now all that a signal will need: a step may fill the memory, or delete our site-packages."""
        if not is_disabled():
            region = self.instance.known_region() or "us-east-1"  # any region loads the same files
            for service in ("autoscaling", "cloudformation", "ec2"):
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
        parameters: Mapping[str, Any] | None = None,
        **request: Any,
    ) -> Any:
        """One attempt. The deadline also bounds a body that the caller reads from the reply.

        A user's own call has `parameters`, whose names may be those of ours, and gets boto3's client as it comes.
        """
        client = self.clients().get(service, region or self.region(deadline), stock=parameters is not None)
        from agent.aws.refusals import STALE_KEYS, translated

        if self.on_instance:
            self.instance.keys(deadline.at_most(5))
        try:
            subject = subject or f"{service}:{client.api_name(operation)}"
            with translated(subject), sockets.within(deadline):
                return client.call(operation, {**request, **(parameters or {})})
        except Denied as error:
            if error.answer in STALE_KEYS and self.instance.distrust_keys():
                raise Transient(error.code, error.message, error.hint, answer=error.answer) from error
            raise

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
