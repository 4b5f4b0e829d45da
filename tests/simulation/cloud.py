"""IMDS and the APIs, behind the interface of the agent's Aws. Each call can meet a fault."""

import json

from urllib3.exceptions import ConnectTimeoutError

from agent.errors import AgentError, Denied, Throttled, Transient
from agent.signals.discovery import Discovery

from . import balancer
from .group import LAUNCH, TERMINATION
from .kernel import never

LATENCY = 0.05
NOT_OPEN = "No active Lifecycle Action found with instance ID i-1"
STACK_TAGS = {"aws:cloudformation:stack-name": "web", "aws:cloudformation:logical-id": "Group"}
GROUP_TAGS = {"aws:autoscaling:groupName": "web-group"}


class Identity:
    id = "i-1"

    def __init__(self, pending_time):
        self.pending_time = pending_time


class ModelDiscovery(Discovery):
    def signal_stack(self, stack, resource, status, deadline):
        self.aws.call("cloudformation", "signal_resource", deadline, Status=status)

    def is_group_at_rest(self, stack, resource, deadline):
        return not self.aws.call("cloudformation", "describe_stack_resource", deadline)


class ModelAws:
    def __init__(self, machine):
        self._machine = machine
        self._world = machine.world
        self._clock = machine.clock
        self._group = machine.world.group
        self._setup = machine.world.setup
        self._faults = machine.world.faults
        self.imds = self
        self.instance = self
        self._identity = None

    def text(self, path, deadline, quiet=False):
        self._reach_imds(deadline)
        if path == "autoscaling/target-lifecycle-state":
            return self._group.shown or None
        if path == "spot/instance-action":
            if not self._world.spot:
                return None
            return json.dumps({"action": self._world.spot_action, "time": self._world.spot()})
        if path == "instance-life-cycle":
            return "spot" if any("spot" in act for act in self._setup.acts) else "on-demand"
        if not self._setup.tags_in_imds:
            return None
        if path == "tags/instance":
            return "\n".join(self._tags())
        key = path.rpartition("/")[2]
        return self._tags()[key]

    def identity(self, deadline, fresh=False):
        if not self._identity:
            self._identity = self._world.disk.runtime.get("identity")
        if not self._identity:
            self._reach_imds(deadline)
            self._machine.check_alive()
            self._identity = Identity(self._world.pending_time)
            self._world.disk.runtime["identity"] = self._identity
        return self._identity

    keys = identity

    def own_region(self, deadline):
        self.identity(deadline)
        return "region"

    def await_role(self, deadline):
        pass

    def load_signal_clients(self, s3):
        pass

    def call(self, service, operation, deadline, region="", subject="", is_signal=False, **request):
        if service in balancer.SERVICES:
            service = "balancer"
        machine = self._machine
        active = self._faults.active
        self._world.judge.tried(machine, service)
        self.identity(deadline)
        machine.point()
        if deadline.stopped() or active.get(f"{service} hangs"):
            deadline.sleep(deadline.remaining())
            self._fail(Transient, operation, "timed out")
        self._clock.wait(never, LATENCY)
        has_no_route = service == "balancer" and not self._setup.balancing.has_route
        if active.get("outage") or has_no_route:
            self._fail(Transient, operation, "No connection", cause=ConnectTimeoutError())
        if self._world.throttles(service):
            self._fail(Throttled, operation, "Throttling")
        if active.get(f"{service} denies"):
            self._fail(Denied, operation, "AccessDenied")
        if service == "balancer":
            return getattr(self._group.balancer, operation)(**request)
        reply = getattr(self, f"_{operation}")(**request)
        if not operation.startswith("describe"):
            machine.point()
            if active.get(f"{service} loses replies"):
                self._fail(Transient, operation, "Connection reset")
        return reply

    def _fail(self, kind, operation, message, cause=None):
        self._world.note(self._machine.process.name, operation, message)
        raise kind("aws_error", f"{operation}: {message}", answer=message) from cause

    def _reach_imds(self, deadline):
        self._machine.check_alive()

        def is_down():
            return self._faults.active.get("IMDS is down")

        if is_down():
            self._clock.wait(lambda: not is_down() or deadline.stopped(), deadline.remaining())
        if is_down():
            raise Transient("imds_unreachable", "IMDS does not answer")

    def _tags(self):
        tags = {}
        if self._world.kernel.now < self._setup.tag_lag:
            return tags
        if self._setup.has_stack:
            tags.update(STACK_TAGS)
        if self._setup.has_group:
            tags.update(GROUP_TAGS)
        return tags

    def _describe_tags(self, Filters):
        return {"Tags": [{"Key": key, "Value": value} for key, value in self._tags().items()]}

    def _describe_auto_scaling_instances(self, InstanceIds):
        is_listed = self._setup.has_group and self._world.kernel.now >= self._setup.listing_lag
        entry = {"AutoScalingGroupName": "web-group", "LifecycleState": self._group.state}
        return {"AutoScalingInstances": [entry] if is_listed else []}

    def _describe_lifecycle_hooks(self, AutoScalingGroupName):
        hooks = [
            {
                "LifecycleHookName": name,
                "LifecycleTransition": "TERMINATING" if name == TERMINATION else "LAUNCHING",
                "HeartbeatTimeout": self._setup.hook_timeout,
            }
            for name in self._setup.hooks
        ]
        return {"LifecycleHooks": hooks}

    def _describe_auto_scaling_groups(self, AutoScalingGroupNames):
        policy = {"RetentionTriggers": {"TerminateHookAbandon": "retain" if self._setup.retains else "terminate"}}
        pool = {"InstanceReusePolicy": {"ReuseOnScaleIn": bool(self._setup.pool)}}
        peers = self._world.peers
        instances = [
            {"InstanceId": name, "LifecycleState": state, "HealthStatus": "Healthy" if is_healthy else "Unhealthy"}
            for name, state, is_healthy in peers.describe()
        ]
        description = {
            "DesiredCapacity": peers.desired_capacity,
            "Instances": instances,
            "WarmPoolConfiguration": pool,
            "InstanceLifecyclePolicy": policy,
            **self._group.balancer.listing(),
        }
        return {"AutoScalingGroups": [description]}

    def _describe_stack_resource(self):
        return not self._setup.balancing or self._setup.balancing.is_stack_waiting

    def _record_lifecycle_action_heartbeat(self, LifecycleHookName, **_):
        self._require_open(LifecycleHookName)
        self._group.heartbeat(LifecycleHookName)

    def _complete_lifecycle_action(self, LifecycleHookName, LifecycleActionResult, **_):
        self._require_open(LifecycleHookName)
        judge = self._world.judge
        if LifecycleHookName == LAUNCH:
            judge.heard(self._machine, "hook", LifecycleActionResult == "CONTINUE")
        else:
            judge.released(self._machine, LifecycleActionResult)
        if LifecycleHookName == TERMINATION or LifecycleActionResult == "ABANDON":
            judge.removal(self._machine, f"{LifecycleActionResult} to {LifecycleHookName}")
        self._group.close(LifecycleHookName, LifecycleActionResult)

    def _require_open(self, hook):
        if hook not in self._group.open or self._faults.active.get("the hook is not found"):
            raise AgentError("aws_error", NOT_OPEN, answer="ValidationError")

    def _set_instance_health(self, **_):
        self._world.judge.removal(self._machine, "Unhealthy")
        if self._machine.process.phase == "health":
            self._world.peers.mark_own()
        self._world.kernel.later(5, self._group.terminate)

    def _signal_resource(self, Status):
        is_repeat = "stack" in self._world.judge.told
        self._world.judge.heard(self._machine, "stack", Status == "SUCCESS")
        if is_repeat:
            raise AgentError("aws_error", "Signal with ID i-1 already exists.", answer="ValidationError")

    def _put_signal(self, Status):
        self._world.judge.heard(self._machine, "handle", Status == "SUCCESS")

    def _put_object(self):
        self._world.judge.heard(self._machine, "evidence", False)
