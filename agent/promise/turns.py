"""Whether the group can spare an instance whose health check fails, and whose turn it is to go.

A shared dependency fails the check on every instance at once, and they have no lock to share. So time is cut into
turns, and each instance works out the same order for each turn. An instance is marked unhealthy only if the group
could still spare it after all those ahead of it had gone. So it does not matter which of them has gone already.

A new instance is on trial, and does not count as capacity, for as long as its launch may yet fail.
"""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from agent.promise import bounds
from agent.promise.group import GroupState
from agent.promise.group_description import GroupDescription, Member

_TURNS_FORESEEN = 10  # The group will have changed by the end of these, so no later turn is worked out.
_NO_TRIAL = 0.0  # This stands for the end of the trial of an instance that never had one.


class Hold(NamedTuple):
    """Why the instance may not be marked now."""

    why: str
    turn_in: float | None = None  # The seconds until its turn. It is None while the group can spare no one.


def hold_of(group: GroupDescription, instance_id: str, now: float, on_trial: Collection[str] = ()) -> Hold | None:
    """None if the instance may be marked at once. `now` is the time of day at which the group was described."""
    is_marked_already = any(member.id == instance_id and not member.is_healthy for member in group.members)
    if is_marked_already:  # The group loses nothing more by it.
        return None

    serving = [member for member in serving_members(group) if member.id == instance_id or member.id not in on_trial]
    if not any(member.id == instance_id for member in serving):
        return Hold("the group does not list this instance as in service")
    if not _can_spare_one(group, serving):
        return Hold(_describe_shortage(group, serving))
    if len(serving) == 1:  # There is no one to take turns with.
        return None

    turn = int(now // bounds.TURN)
    is_turn_open = now % bounds.TURN < bounds.TURN_OPEN
    if is_turn_open and _may_go(group, serving, instance_id, turn):
        return None

    turn_in = _next_turn(group, serving, instance_id, turn) * bounds.TURN - now
    return Hold("it waits for its turn, as other instances may be failing too", turn_in)


def serving_members(group: GroupDescription) -> list[Member]:
    return [member for member in group.members if member.is_healthy and member.state is GroupState.IN_SERVICE]


def trial_ends(earlier: Mapping[str, float] | None, group: GroupDescription, new_end: float) -> dict[str, float]:
    """When each serving instance's trial ends. `earlier` is the last result; without one, no instance has a trial.

    Without a launch hook, the group calls a replacement healthy and in service while its launch may yet fail.
    """
    ids = [member.id for member in serving_members(group)]
    if earlier is None:
        return dict.fromkeys(ids, _NO_TRIAL)
    return {member_id: earlier.get(member_id, new_end) for member_id in ids}


def still_on_trial(ends: Mapping[str, float], now: float) -> list[str]:
    """Once a new instance has outlasted its trial, launches are known to work, and the other new ones count too."""
    has_one_outlasted = any(_NO_TRIAL < end <= now for end in ends.values())
    if has_one_outlasted:
        return []
    return [member_id for member_id, end in ends.items() if now < end]


def _missing(group: GroupDescription, serving: Sequence[Member]) -> int:
    return group.desired_capacity - sum(member.weight for member in serving)


def _can_spare_one(group: GroupDescription, serving: Sequence[Member]) -> bool:
    missing = _missing(group, serving)
    if missing <= 0:
        return True
    # With weights, the last instance may be over two thirds of the desired capacity by itself.
    is_last = len(serving) == 1
    return not is_last and not _lacks_a_third(group, serving)


def _lacks_a_third(group: GroupDescription, serving: Sequence[Member]) -> bool:
    return _missing(group, serving) * 3 >= group.desired_capacity


def _may_go(group: GroupDescription, serving: Sequence[Member], instance_id: str, turn: int) -> bool:
    own_place = _place(instance_id, turn)
    not_ahead = [member for member in serving if _place(member.id, turn) >= own_place]
    return _can_spare_one(group, not_ahead)


def _place(instance_id: str, turn: int) -> bytes:
    """Every release must work this out alike. It does not depend on the other instances, which come and go."""
    return hashlib.sha256(f"{turn} {instance_id}".encode()).digest()


def _next_turn(group: GroupDescription, serving: Sequence[Member], instance_id: str, turn: int) -> int:
    last_foreseen = turn + _TURNS_FORESEEN
    for later in range(turn + 1, last_foreseen):
        if _may_go(group, serving, instance_id, later):
            return later
    return last_foreseen


def _describe_shortage(group: GroupDescription, serving: Sequence[Member]) -> str:
    shortage = f"{_missing(group, serving)} of {group.desired_capacity}"
    share = "a third or more" if _lacks_a_third(group, serving) else "all the rest"
    why = f"{share} of the group's desired capacity ({shortage}) is not healthy and in service"
    has_members_on_trial = len(serving) < len(serving_members(group))
    if has_members_on_trial:
        why += ", or may still be launching"
    return why
