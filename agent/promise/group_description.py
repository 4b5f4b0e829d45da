"""One description of the Auto Scaling group, and what its load balancers say of their targets."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

from agent.promise.group import GroupState


class Balancer(NamedTuple):
    """A target group of an application, network or gateway load balancer; or a classic load balancer."""

    id: str  # This is a target group's ARN, or a classic balancer's name.

    @property
    def is_classic(self) -> bool:
        return not self.id.startswith("arn:")  # A classic balancer's name cannot hold a colon.

    def __str__(self) -> str:
        if self.is_classic:
            return f"load balancer {self.id}"
        # The ARN ends in "targetgroup/NAME/ID".
        _, _, name_and_id = self.id.partition("/")
        name, _, _ = name_and_id.partition("/")
        return f"target group {name}"


class Member(NamedTuple):
    """An instance of the group. Those in its warm pool are not among them."""

    id: str
    state: GroupState
    is_healthy: bool  # This is the group's own opinion, and not a balancer's.
    weight: int = 1  # It counts for this much of the desired capacity.


class GroupDescription(NamedTuple):
    balancers: tuple[Balancer, ...] = ()
    desired_capacity: int = 0
    members: tuple[Member, ...] = ()  # This instance is among them, once the group lists it.
    retains_abandoned: bool = False  # An ABANDON to a termination hook keeps the instance.
    return_state: str = ""  # Stopped, Hibernated or Running, if a scale-in may put an instance back in the warm pool.
    suspended: tuple[str, ...] = ()  # These are the names of suspended processes, such as AddToLoadBalancer.
    described_at: float | None = None  # The time of day by AWS's clock, if the reply gave it.


class Health(Enum):
    """What a balancer says of a target."""

    UNKNOWN = auto()  # The balancer itself cannot tell, or named a state that is new.
    UNREGISTERED = auto()
    INITIAL = auto()  # It is being registered, or its first checks are still being made.
    HEALTHY = auto()
    UNHEALTHY = auto()
    UNCHECKED = auto()  # It gets requests, but the target group has no health check.
    UNUSED = auto()  # It gets no requests: it is stopped, in a zone that is not enabled, or behind no balancer.
    DRAINING = auto()  # It is being deregistered.


GETS_REQUESTS = (Health.HEALTHY, Health.UNCHECKED)


class TargetHealth(NamedTuple):
    id: str
    health: Health
    reason: str = ""  # This is in the balancer's own words.
    port: int | None = None  # One instance may be in a target group on several ports.
