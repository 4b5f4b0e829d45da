"""The `register` phase: what a load balancer's answer means for the stack's signal."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from enum import Enum, auto

from agent.promise.group import Target
from agent.promise.group_description import GETS_REQUESTS, Health, TargetHealth
from agent.promise.life import Records
from agent.promise.phases import LAUNCH_HOOK, PHASES
from agent.promise.record import Record

_NOT_REGISTERED = "not registered"
_REJECTED = (Health.UNHEALTHY, Health.UNUSED)
# Only a target group that a load balancer uses can put a target in one of these states.
_CHECKED = (Health.INITIAL, Health.HEALTHY, Health.UNHEALTHY)


class Decision(Enum):
    WAIT = auto()
    ACCEPT = auto()
    ACCEPT_UNPROVED = auto()  # The instance is not healthy, but nor is the rest, so that says nothing of its launch.


def own_health(instance_id: str, targets: Sequence[TargetHealth]) -> TargetHealth:
    """An instance that is registered on several ports gets requests on each, so the worst of them counts."""
    own = [target for target in targets if target.id == instance_id]
    if not own:
        return TargetHealth(instance_id, Health.UNREGISTERED, _NOT_REGISTERED)

    staying = [target for target in own if target.health is not Health.DRAINING]
    for target in staying:
        if target.health not in GETS_REQUESTS:
            return target
    return staying[0] if staying else own[0]


def are_others_mostly_healthy(instance_id: str, targets: Sequence[TargetHealth]) -> bool:
    """Tell whether the other targets show that an instance ought to pass the check.

    Targets on their way in or out do not count, or each batch of a rolling update would excuse the next one.
    A target whose health is unknown counts as healthy, as it must not excuse this instance either.
    """
    others = _health_of_others(instance_id, targets)
    healthy = sum(health in (*GETS_REQUESTS, Health.UNKNOWN) for health in others)
    unhealthy = others.count(Health.UNHEALTHY)
    return healthy > 0 and healthy >= unhealthy


def decide(instance_id: str, targets: Sequence[TargetHealth], were_others_healthy: bool) -> Decision:
    """Judge one answer from a balancer. `were_others_healthy` tells that most were healthy in its first answer.

    Targets that fail after that are no excuse. They may run the same bad release as this instance, or have broken
    under its share of the load.
    """
    health = own_health(instance_id, targets).health
    if health in GETS_REQUESTS:
        return Decision.ACCEPT
    if health not in _REJECTED:
        return Decision.WAIT

    must_pass = were_others_healthy or are_others_mostly_healthy(instance_id, targets)
    if must_pass:
        return Decision.WAIT
    return Decision.ACCEPT_UNPROVED


def _health_of_others(instance_id: str, targets: Sequence[TargetHealth]) -> list[Health]:
    """Each is judged as this instance is, and counts once, however many ports it has."""
    ports_by_instance = defaultdict(list)
    for target in targets:
        if target.id != instance_id:
            ports_by_instance[target.id].append(target)
    return [own_health(other, ports).health for other, ports in ports_by_instance.items()]


def may_be_unused(targets: Sequence[TargetHealth]) -> bool:
    """Whether the targets leave it open that no load balancer uses their group."""
    return not any(target.health in _CHECKED for target in targets)


def why_stop_waiting(register: Record, records: Records, target: Target) -> str:
    """Why the balancers will never call the instance healthy for this run; empty while they may."""
    if target is Target.TERMINATED:
        return "the instance is being terminated"

    # A register run has the number of the run that it follows.
    later_runs = [record for record in records.values() if record.number > register.number]
    has_been_in_pool = any(PHASES[record.phase].hook == LAUNCH_HOOK for record in later_runs)
    if target is Target.POOL or has_been_in_pool:
        return "the instance was returned to the warm pool"
    return ""
