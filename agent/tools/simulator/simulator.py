"""Serves a simulated account over HTTP: records each request, applies its fault, and hands it to a service."""

from __future__ import annotations

import os
import time
from email.utils import formatdate
from typing import Callable

from . import auth, autoscaling, cloudformation, ec2, elb, elbv2, imds, s3, secretsmanager, ssm, sts, wait_handles
from .account import Account
from .faults import Fault, raise_injected
from .replies import AwsError, failure
from .request import Request, parse
from .server import HttpRequest, Reply, Server
from .timeline import Call

Handler = Callable[[Account, Request], Reply]

_HANDLERS: dict[tuple[str, str], Handler] = {
    ("autoscaling", "CompleteLifecycleAction"): autoscaling.complete_action,
    ("autoscaling", "DescribeAutoScalingGroups"): autoscaling.describe_groups,
    ("autoscaling", "DescribeAutoScalingInstances"): autoscaling.describe_instances,
    ("autoscaling", "DescribeLifecycleHooks"): autoscaling.describe_hooks,
    ("autoscaling", "DescribeWarmPool"): autoscaling.describe_warm_pool,
    ("autoscaling", "RecordLifecycleActionHeartbeat"): autoscaling.record_heartbeat,
    ("autoscaling", "SetInstanceHealth"): autoscaling.set_health,
    ("cloudformation", "DescribeStackResource"): cloudformation.describe_stack_resource,
    ("cloudformation", "SignalResource"): cloudformation.signal_resource,
    ("ec2", "DescribeTags"): ec2.describe_tags,
    ("elasticloadbalancing", "DeregisterInstancesFromLoadBalancer"): elb.deregister_instances,
    ("elasticloadbalancing", "DeregisterTargets"): elbv2.deregister_targets,
    ("elasticloadbalancing", "DescribeInstanceHealth"): elb.describe_instance_health,
    ("elasticloadbalancing", "DescribeLoadBalancerAttributes"): elb.describe_attributes,
    ("elasticloadbalancing", "DescribeTargetGroupAttributes"): elbv2.describe_attributes,
    ("elasticloadbalancing", "DescribeTargetGroups"): elbv2.describe_target_groups,
    ("elasticloadbalancing", "DescribeTargetHealth"): elbv2.describe_target_health,
    ("elasticloadbalancing", "RegisterInstancesWithLoadBalancer"): elb.register_instances,
    ("elasticloadbalancing", "RegisterTargets"): elbv2.register_targets,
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
# When one of these calls is refused, the timeline says so under the listener's name.
# Heartbeats are left out, because it is normal for the last one to come too late.
_LISTENERS = {
    "SignalResource": "cloudformation",
    "CompleteLifecycleAction": "lifecycle",
    "SetInstanceHealth": "health",
    "signal": "wait_handle",
}


class SimulatedAws(Account):
    """An account that answers requests, for as long as its `with` block lasts."""

    def __init__(self, host: str = "127.0.0.1", port: int = 0, s3_folder: str | os.PathLike[str] | None = None) -> None:
        super().__init__(s3_folder)
        self.host = host
        self.port = port
        self.events = self.timeline.events
        self.wait_handle_signals = self.wait_handles.signals
        self.calls: list[Call] = []
        # This is called with "before" and "after" for each call. Raising ConnectionError from it drops the call.
        self.on_call: Callable[[Call, str], object] | None = None
        # This answers the calls that are not simulated.
        self.fallback: Handler | None = None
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
        is_ipv6 = ":" in self.host
        if is_ipv6:
            return f"http://[{self.host}]:{self.port}"
        return f"http://{self.host}:{self.port}"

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
        except Exception as bug:
            # The client will take this for an outage and retry, so __exit__ raises it too.
            self._bugs.append(bug)
            return Reply(500, f"the simulator failed: {bug!r}".encode())

    def _handle(self, request: Request) -> Reply:
        call = request.call
        call.auth = auth.claimed_caller(request)
        with self.timeline.lock:
            fault = self._take_fault(call)
            call.fault = fault.kind if fault else None
            self.calls.append(call)

        on_call = self.on_call
        if on_call:
            on_call(call, "before")
            # If the callback killed the client, the request counts as never sent.
            if request.http.client_left():
                return Reply(delivery="reset")

        if call.fault == "reset":
            return Reply(delivery="reset")
        if call.fault == "hang":
            return Reply(delivery="hang")
        if fault and fault.kind == "slow":
            self._server.stopping.wait(fault.delay)
        if call.service == "s3" and self.s3.latency:
            self._server.stopping.wait(self.s3.latency)

        with self.timeline.lock:
            reply = self._dispatch(request)
        reply.headers["Date"] = formatdate(time.time() + self.clock_offset, usegmt=True)
        if fault:
            fault.spoil_delivery(reply)

        on_call = self.on_call
        if on_call:
            on_call(call, "after")
        return reply

    def _take_fault(self, call: Call) -> Fault | None:
        for fault in self._faults:
            is_hit = fault.take(call)
            if is_hit:
                return fault
        return None

    def _dispatch(self, request: Request) -> Reply:
        call = request.call
        if call.fault == "unauthorized":
            # Trying the same token again must not help.
            self.instance.expire_tokens()

        try:
            auth.authenticate(self, request)
            raise_injected(request)
            handler = self._handler_for(call)
            reply = handler(self, request)
        except AwsError as error:
            call.error = error.code
            if call.action in _LISTENERS:
                self.timeline.note(_LISTENERS[call.action], f"refused: {error.code}: {error.message}")
            reply = failure(request, error)
        call.status = reply.status
        return reply

    def _handler_for(self, call: Call) -> Handler:
        if call.service == "imds":
            return imds.serve
        handler = _HANDLERS.get((call.service, call.action), self.fallback)
        if handler is None:
            raise AwsError(400, "InvalidAction", f"{call.service} {call.action} is not simulated")
        return handler
