"""The simulated AWS as a whole: its parts, and the way of one request through them."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable
from email.utils import formatdate
from typing import Any, Callable

from . import auth, autoscaling, cloudformation, ec2, imds, s3, secretsmanager, ssm, sts, wait_handles
from .buckets import Buckets
from .faults import Fault, raise_injected
from .group import Group, Hook
from .instance import Instance
from .replies import AwsError, failure
from .request import Request, parse
from .server import HttpRequest, Reply, Server
from .timeline import Call, Timeline

_HANDLERS: dict[tuple[str, str], Callable[[SimulatedAws, Request], Reply]] = {
    ("autoscaling", "CompleteLifecycleAction"): autoscaling.complete_action,
    ("autoscaling", "DescribeAutoScalingInstances"): autoscaling.describe_instances,
    ("autoscaling", "DescribeLifecycleHooks"): autoscaling.describe_hooks,
    ("autoscaling", "DescribeWarmPool"): autoscaling.describe_warm_pool,
    ("autoscaling", "RecordLifecycleActionHeartbeat"): autoscaling.record_heartbeat,
    ("autoscaling", "SetInstanceHealth"): autoscaling.set_health,
    ("cloudformation", "DescribeStackResource"): cloudformation.describe_stack_resource,
    ("cloudformation", "SignalResource"): cloudformation.signal_resource,
    ("ec2", "DescribeTags"): ec2.describe_tags,
    ("s3", "GetObject"): s3.get_object,
    ("s3", "HeadObject"): s3.get_object,
    ("s3", "ListObjectsV2"): s3.list_objects,
    ("s3", "PutObject"): s3.put_object,
    ("secretsmanager", "DescribeSecret"): secretsmanager.describe_secret,
    ("secretsmanager", "GetSecretValue"): secretsmanager.get_secret_value,
    ("ssm", "GetParameter"): ssm.get_parameter,
    ("ssm", "GetParameters"): ssm.get_parameters,
    ("sts", "GetCallerIdentity"): sts.get_caller_identity,
    ("wait_handle", "signal"): wait_handles.signal,
}
# A refusal of one of these goes on the timeline, under the listener's name. A late heartbeat's is no news.
_LISTENERS = {
    "SignalResource": "cloudformation",
    "CompleteLifecycleAction": "lifecycle",
    "SetInstanceHealth": "health",
    "signal": "wait_handle",
}


class SimulatedAws:
    """One instance and the services around it. It serves inside a `with` block."""

    def __init__(self, host: str = "127.0.0.1", port: int = 0, s3_folder: str | os.PathLike[str] | None = None) -> None:
        self.host, self.port = host, port
        self.timeline = Timeline()
        self.events = self.timeline.events
        self.calls: list[Call] = []
        self.instance = Instance(self.timeline)
        self.stack: cloudformation.Stack | None = None
        self.group: Group | None = None
        self.s3 = Buckets(s3_folder)
        self.parameters = ssm.Parameters()
        self.secrets = secretsmanager.Secrets()
        self.wait_handles = wait_handles.WaitHandles()
        self.wait_handle_signals = self.wait_handles.signals
        self.policy: dict[str, Any] | None = None
        self.clock_offset = 0.0  # how far AWS's clock is ahead, for signatures and the Date header
        # Called with "before" and "after". Raising ConnectionError from it drops the call there.
        self.on_call: Callable[[Call, str], object] | None = None
        self.fallback: Callable[[SimulatedAws, Request], Reply] | None = None  # for calls that are not simulated
        self._faults: list[Fault] = []
        self._bugs: list[Exception] = []

    def __enter__(self) -> SimulatedAws:
        self._server = Server(self.host, self.port, self._answer)
        self.port = self._server.port
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._server.close()
        self.timeline.stop()
        if self._bugs and error_type is None:
            raise self._bugs[0]

    @property
    def url(self) -> str:
        return f"http://[{self.host}]:{self.port}" if ":" in self.host else f"http://{self.host}:{self.port}"

    def environment(self) -> dict[str, str]:
        return {"AWS_EC2_METADATA_SERVICE_ENDPOINT": self.url, "AWS_ENDPOINT_URL": self.url}

    @property
    def user_credentials(self) -> dict[str, str]:
        """The environment of a laptop, to which `policy` does not apply."""
        return {
            "AWS_ACCESS_KEY_ID": auth.USER_KEYS.access_key,
            "AWS_SECRET_ACCESS_KEY": auth.USER_KEYS.secret_key,
            "AWS_REGION": self.instance.region,
            "AWS_DEFAULT_REGION": self.instance.region,
        }

    def add_stack(
        self,
        name: str = "web",
        resource: str = "Group",
        waiting: bool = True,
        metadata: dict[str, Any] | None = None,
    ) -> cloudformation.Stack:
        arn = self.instance.arn("cloudformation", f"stack/{name}/6d1f0c52-0000-4000-8000-000000000001")
        status = "CREATE_IN_PROGRESS" if waiting else "CREATE_COMPLETE"
        with self.timeline.lock:
            self.stack = cloudformation.Stack(name, arn, resource, status, metadata or {})
            self.instance.tags.update(self.stack.tags)
            if self.group:
                self.group.tags.update(self.stack.tags)
            return self.stack

    def add_group(
        self,
        name: str = "web-group",
        hooks: Iterable[Hook] = (Hook("bootstrap-launch"),),
        warm_pool: str | None = None,
        state: str | None = None,
    ) -> Group:
        with self.timeline.lock:
            self.group = Group(self.timeline, name, hooks, warm_pool, state)
            self.instance.tags["aws:autoscaling:groupName"] = name
            if self.stack:
                self.group.tags.update(self.stack.tags)
            return self.group

    def wait_handle(self, expired: bool = False) -> str:
        return self.url + self.wait_handles.issue(self.instance, expired)

    def inject(self, fault: Fault) -> Fault:
        """Where several faults match a call, the earliest that is still live takes it."""
        fault.injected = time.monotonic()
        self._faults.append(fault)
        return fault

    def clear_faults(self) -> None:
        self._faults = []

    def _answer(self, http: HttpRequest) -> Reply:
        try:
            return self._handle(parse(http))
        except ConnectionError:
            return Reply(delivery="reset")
        except Exception as bug:  # the client would take it for an outage and retry, so __exit__ raises it
            self._bugs.append(bug)
            return Reply(500, f"the simulator failed: {bug!r}".encode())

    def _handle(self, request: Request) -> Reply:
        call = request.call
        call.auth = auth.claimed(request)
        with self.timeline.lock:
            fault = next((fault for fault in self._faults if fault.strikes(call)), None)
            call.fault = fault.kind if fault else None
            self.calls.append(call)
        if on_call := self.on_call:
            on_call(call, "before")
            if request.http.client_left():  # killed by the callback, so as if it had never been sent
                return Reply(delivery="reset")
        if call.fault in ("reset", "hang"):
            return Reply(delivery="hang" if call.fault == "hang" else "reset")
        if fault and fault.kind == "slow":
            self._server.stopping.wait(fault.delay)
        if call.service == "s3" and self.s3.latency:
            self._server.stopping.wait(self.s3.latency)

        with self.timeline.lock:
            reply = self._act(request)
        reply.headers["Date"] = formatdate(time.time() + self.clock_offset, usegmt=True)
        if call.fault == "lose_reply":
            reply.delivery = "reset"
        elif call.fault == "short_body":
            reply.delivery = "short"
        elif fault and fault.kind in ("drip", "drip_body"):
            reply.delivery, reply.drip_seconds = "drip" if fault.kind == "drip" else "drip_body", fault.delay
        if on_call := self.on_call:
            on_call(call, "after")
        return reply

    def _act(self, request: Request) -> Reply:
        call = request.call
        handler = imds.serve if call.service == "imds" else _HANDLERS.get((call.service, call.action), self.fallback)
        if call.fault == "unauthorized":
            self.instance.expire_tokens()  # so that trying the same token again does not help
        try:
            auth.authenticate(self, request)
            raise_injected(request)
            if handler is None:
                raise AwsError(400, "InvalidAction", f"{call.service} {call.action} is not simulated")
            reply = handler(self, request)
        except AwsError as error:
            call.error = error.code
            if call.action in _LISTENERS:
                self.timeline.note(_LISTENERS[call.action], f"refused: {error.code}: {error.message}")
            reply = failure(request, error)
        call.status = reply.status
        return reply
