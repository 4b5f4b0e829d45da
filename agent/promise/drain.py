"""The way out of service: when a drain may begin, what a Spot notice leaves time for, and what the hook is told."""

from __future__ import annotations

from collections.abc import Sequence

from agent.promise.group import GroupState, Target, target_of
from agent.promise.group_description import GETS_REQUESTS, TargetHealth
from agent.promise.hook_waits import wait_of_drain
from agent.promise.life import Records, hook_of
from agent.promise.phases import LAUNCH, LAUNCH_HOOK, ON_TERMINATE
from agent.promise.record import FAILED, Record

# All of these are in seconds.
FIRST_ANSWER = 20  # A drain waits this long for the group's first answer, as no hook's timeout is below 30 s.
LONGEST_DELAY = 3600  # No balancer's deregistration delay is longer.
DELAY_MARGIN = 60  # The group may begin to deregister the instance this long after IMDS shows the move.
SPOT_NOTICE = 120
OPEN_REQUESTS = 30  # At a Spot notice, open requests get at most this long.
ALWAYS_STEPS = 30  # This much of a Spot notice is kept for `always` steps.
_USUAL_DELAY = 300
_LEAST_SILENCE = 10


# A scale-in.


def is_hook_to_come(target: Target, state: GroupState) -> bool:
    """Whether the group is yet to open the termination hook, as it is while a balancer drains the instance."""
    return state in wait_of_drain(target).early


def longest_silence(hook_timeout: float) -> float:
    """How long a drain waits on a group that does not answer. The hook may be open by then, with its timer running."""
    return max(_LEAST_SILENCE, min(hook_timeout / 3, _USUAL_DELAY + DELAY_MARGIN))


# A Spot notice.


def notice_seconds(until: float | None, wall: float) -> float:
    """What is left of a notice. A time that is past or far off says only that the host's clock is wrong."""
    if until is None or until <= wall:
        return SPOT_NOTICE
    return min(SPOT_NOTICE, until - wall)


def seconds_for_requests(seconds_left: float) -> float:
    return min(OPEN_REQUESTS, seconds_left / 3)


def seconds_before_always(seconds_left: float) -> float:
    """How long the other steps may go on, if there is an `always` step to keep time for."""
    return seconds_left - min(ALWAYS_STEPS, seconds_left / 2)


def is_last_healthy(targets: Sequence[TargetHealth], instance_id: str) -> bool:
    serving = {target.id for target in targets if target.health in GETS_REQUESTS}
    return serving == {instance_id}


# The answer to the hook.


def has_drain_failed(record: Record, records: Records) -> bool:
    """Whether this run answers for a drain that failed. A `release` does, if that drain's answer reached no hook."""
    if record.phase == ON_TERMINATE:
        return record.state == FAILED

    drain = records.get(ON_TERMINATE)
    if not drain or drain.state != FAILED or drain.has_told("lifecycle"):
        return False
    has_served_since = any(hook_of(run) == LAUNCH_HOOK and run.number > drain.number for run in records.values())
    return not has_served_since


def has_never_served(records: Records) -> bool:
    """Whether the launch hook was abandoned. To retain such instances would keep each launch of a bad release."""
    launch = records.get(LAUNCH)
    return launch is not None and launch.state == FAILED and launch.has_told("lifecycle")


def abandons(record: Record, *, retains: bool | None, has_other_hooks: bool) -> bool:
    """Whether a failed drain answers ABANDON. `retains` is None if the group's lifecycle policy cannot be read.

    In a group that retains nothing, ABANDON cuts the other hooks short, and ends an instance that the pool would keep.
    """
    if retains is not None:
        return retains
    return not has_other_hooks and target_of(record.target) is not Target.POOL
