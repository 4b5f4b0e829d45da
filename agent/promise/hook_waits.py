"""Tells from an instance's lifecycle state whether the hook that a run must answer is to come, open, or over.

A group stops at a hook several times in an instance's life, such as on each way into and out of a warm pool.
Each of those stops is a wait.
"""

from __future__ import annotations

from typing import NamedTuple

from agent.promise.group import POOLED, GroupState, Target, target_of
from agent.promise.phases import LAUNCH, LAUNCH_HOOK, PHASES
from agent.promise.record import FAILED, Record


class Wait(NamedTuple):
    """The wait that a run answers. In any state that is not named, it is over."""

    early: tuple[GroupState, ...]  # The states in which its hook is yet to open.
    open: tuple[GroupState, ...]
    recurs: bool = True  # Its hook may since have opened for another wait, so the state is asked first.


_REPLACEMENT = (GroupState.REPLACING, GroupState.REPLACING_WAIT, GroupState.REPLACED)
_SERVING = (GroupState.PENDING, GroupState.PENDING_WAIT, GroupState.IN_SERVICE, GroupState.ASIDE)

_FIRST_LAUNCH = Wait(
    early=(*_REPLACEMENT, GroupState.PENDING),
    open=(GroupState.PENDING_WAIT,),
    recurs=False,
)
_POOL_ENTRY = Wait(
    early=(*_REPLACEMENT, GroupState.POOL_PENDING),
    open=(GroupState.POOL_WAIT,),
)
# A launch may fail before it knows where the instance is bound.
_FAILED_LAUNCH = Wait(
    early=_FIRST_LAUNCH.early + _POOL_ENTRY.early,
    open=_FIRST_LAUNCH.open + _POOL_ENTRY.open,
    recurs=False,
)
_POOL_EXIT = Wait(
    early=(*POOLED, GroupState.ASIDE, GroupState.PENDING),
    open=(GroupState.PENDING_WAIT,),
)
_POOL_RETURN = Wait(
    early=(*_SERVING, GroupState.POOL_PENDING, GroupState.TERMINATING),
    open=(GroupState.POOL_WAIT, GroupState.TERMINATING_WAIT),
)
# A load balancer can take an hour to let go, and the hook opens only then.
_TERMINATION = Wait(
    early=(*_SERVING, *POOLED, GroupState.TERMINATING, GroupState.REPLACING),
    open=(GroupState.TERMINATING_WAIT, GroupState.REPLACING_WAIT),
)
# If the group opens its hook after the drain, the phase `release` answers it.
_SPOT = Wait(
    early=(),
    open=(GroupState.TERMINATING_WAIT,),
)


def wait_of(record: Record) -> Wait:
    target = target_of(record.target)
    if PHASES[record.phase].hook == LAUNCH_HOOK:
        return _launch_wait(record, target)
    return wait_of_drain(target)


def wait_of_drain(target: Target) -> Wait:
    if target is Target.TERMINATED:
        return _TERMINATION
    if target is Target.POOL:
        return _POOL_RETURN
    return _SPOT


def _launch_wait(record: Record, target: Target) -> Wait:
    if record.phase != LAUNCH and target is not Target.POOL:
        return _POOL_EXIT
    if record.state == FAILED:
        return _FAILED_LAUNCH
    if target is Target.POOL:
        return _POOL_ENTRY
    return _FIRST_LAUNCH


def wait_of_hook(kind: str) -> Wait:
    """Where a hook of that kind may be open with no run to answer it."""
    return _POOL_EXIT if kind == LAUNCH_HOOK else _POOL_RETURN


def may_be_open(wait: Wait, state: GroupState) -> bool:
    return state in wait.open or state in (GroupState.UNKNOWN, GroupState.UNLISTED)
