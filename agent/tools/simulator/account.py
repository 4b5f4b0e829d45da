"""All the state of the simulated AWS account. The services read and change it; it knows nothing of HTTP."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from .balancer import Balancer
from .buckets import Buckets
from .group import Group, Hook
from .instance import Instance
from .resources import Parameters, Secrets, Stack, WaitHandles
from .timeline import Timeline


class Account:
    """One instance and the resources around it."""

    def __init__(self, s3_folder: str | os.PathLike[str] | None) -> None:
        self.timeline = Timeline()
        self.instance = Instance(self.timeline)
        self.stack: Stack | None = None
        self.group: Group | None = None
        self.balancers: list[Balancer] = []
        self.s3 = Buckets(s3_folder)
        self.parameters = Parameters()
        self.secrets = Secrets()
        self.wait_handles = WaitHandles()
        # This is the IAM policy of the instance's role. Without one, the role may do anything.
        self.policy: dict[str, Any] | None = None
        # AWS's clock is this many seconds ahead, in signatures and in the Date header.
        self.clock_offset = 0.0

    def add_stack(
        self,
        name: str = "web",
        resource: str = "Group",
        waiting: bool = True,
        metadata: dict[str, Any] | None = None,
    ) -> Stack:
        arn = self.instance.arn("cloudformation", f"stack/{name}/6d1f0c52-0000-4000-8000-000000000001")
        status = "CREATE_IN_PROGRESS" if waiting else "CREATE_COMPLETE"
        with self.timeline.lock:
            self.stack = Stack(name, arn, resource, status, metadata or {})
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
            self.group = Group(self.timeline, self.instance, name, hooks, warm_pool, state)
            self.instance.tags["aws:autoscaling:groupName"] = name
            if self.stack:
                self.group.tags.update(self.stack.tags)
            return self.group

    def add_balancer(
        self,
        name: str = "web",
        kind: str = "application",
        deregistration_delay: float = 300,
        first_state: str = "initial",
    ) -> Balancer:
        """Make a target group or a classic balancer, and attach it to the group."""
        if self.group is None:
            raise ValueError("add the group before its balancer")
        resource = f"loadbalancer/{name}" if kind == "classic" else f"targetgroup/{name}/73e2d6bc24d8a067"
        arn = self.instance.arn("elasticloadbalancing", resource)
        with self.timeline.lock:
            balancer = Balancer(self.timeline, name, arn, kind, deregistration_delay, first_state)
            if self.stack:
                balancer.tags.update(self.stack.tags)
            self.balancers.append(balancer)
            self.group.attach(balancer)
            return balancer

    def join(self, other: Account, instance_id: str, state: str | None = None) -> Group:
        """Become another instance of `other`'s group, behind the same balancers. Call it before any request is served.

        Each instance keeps its own calls, faults, events and view of the stack.
        """
        if other.group is None:
            raise ValueError("there is no group to join")
        self.timeline.lock = other.timeline.lock
        with self.timeline.lock:
            self.instance.id = instance_id
            self.policy = other.policy
            self.balancers = other.balancers
            if other.stack:
                self.add_stack(other.stack.name, other.stack.resource).status = other.stack.status
            group = self.add_group(other.group.name, other.group.hooks, state=state)
            group.join(other.group)
            return group
