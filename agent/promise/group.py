"""What Auto Scaling says of an instance, parsed once, and what follows for a hook."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

from agent.promise import bounds
from agent.promise.phases import LAUNCH, LAUNCH_HOOK, PHASES
from agent.promise.record import FAILED, Record


class Target(Enum):
    """Where the group is taking the instance. IMDS shows this before the state follows."""

    UNKNOWN = auto()
    NONE = auto()  # it is in no group, or IMDS is late
    SERVICE = auto()
    POOL = auto()
    ASIDE = auto()  # standby or detached
    TERMINATED = auto()


def target_of(text: str | None) -> Target:
    """IMDS's word; empty if it has none, and None if it did not answer."""
    if not text:
        return Target.UNKNOWN if text is None else Target.NONE
    if text.endswith("Terminated"):
        return Target.TERMINATED
    if text.startswith("Warmed:"):
        return Target.POOL
    return Target.SERVICE if text == "InService" else Target.ASIDE


class GroupState(Enum):
    """The lifecycle state. Those that the agent treats alike share a member."""

    UNKNOWN = ("?",)  # the group could not be asked, or gave a word that is new
    UNLISTED = ("",)
    PENDING = ("Pending",)
    PENDING_WAIT = ("Pending:Wait",)
    IN_SERVICE = ("Pending:Proceed", "InService")
    ASIDE = ("EnteringStandby", "Standby", "Detaching", "Detached", "Quarantined")
    POOL_PENDING = ("Warmed:Pending",)
    POOL_WAIT = ("Warmed:Pending:Wait",)  # the launch hook on a first entry, the termination hook on a return
    IN_POOL = ("Warmed:Pending:Proceed", "Warmed:Stopped", "Warmed:Running", "Warmed:Hibernated")
    TERMINATING = ("Terminating", "Warmed:Terminating")
    TERMINATING_WAIT = ("Terminating:Wait", "Warmed:Terminating:Wait")
    TERMINATED = ("Terminating:Proceed", "Terminated", "Warmed:Terminating:Proceed", "Warmed:Terminated")
    REPLACING = ("ReplacingRootVolume",)
    REPLACING_WAIT = ("ReplacingRootVolume:Wait",)  # the termination hook
    REPLACED = ("ReplacingRootVolume:Proceed", "RootVolumeReplaced")  # the launch hook comes next


_STATES = {word: state for state in GroupState for word in state.value}
_REPLACEMENT = (GroupState.REPLACING, GroupState.REPLACING_WAIT, GroupState.REPLACED)
_POOL = (GroupState.POOL_PENDING, GroupState.POOL_WAIT, GroupState.IN_POOL)
LEAVING = (GroupState.TERMINATING, GroupState.TERMINATING_WAIT, GroupState.TERMINATED)


def state_of(text: str | None) -> GroupState:
    if text is None:
        return GroupState.UNKNOWN
    return GroupState.TERMINATED if text.endswith("Retained") else _STATES.get(text, GroupState.UNKNOWN)


class Sighting(NamedTuple):
    """All that is known of the instance's place. The group is asked only if IMDS leaves a doubt."""

    target: str | None
    state: GroupState = GroupState.UNKNOWN
    tagged: bool | None = None  # whether a tag names a group; None where IMDS shows no tags
    denied: bool = False  # the role may not ask the group
    age: float = 0  # of the instance, when IMDS last said that it has no target
    asked_for: float = 0  # how long the group has failed to answer


def destination(seen: Sighting) -> str | None:
    """The target to act on, in IMDS's words; empty outside a group, and None while it is not known."""
    if seen.target:
        return seen.target
    if seen.state in _POOL:
        return "Warmed:"
    if seen.state in LEAVING:
        return "Terminated"
    if seen.state not in (GroupState.UNKNOWN, GroupState.UNLISTED):
        return "InService"
    if seen.tagged:
        return None
    if seen.state is GroupState.UNLISTED:
        return ""
    # Only IMDS's silence is left. It is believed once it is too old to be lag, and the group has had its chance.
    has_had_chance = seen.tagged is False or seen.denied or seen.asked_for >= bounds.SEARCH
    return "" if seen.age >= bounds.TARGET_LAG and has_had_chance else None


class Wait(NamedTuple):
    """The wait that a run answers. In any state that is not named, it is over."""

    early: tuple[GroupState, ...]
    open: tuple[GroupState, ...]
    recurs: bool = True  # its hook may since have opened for another wait, so the state is asked first


_FIRST_LAUNCH = Wait((*_REPLACEMENT, GroupState.PENDING), (GroupState.PENDING_WAIT,), recurs=False)
_POOL_ENTRY = Wait((*_REPLACEMENT, GroupState.POOL_PENDING), (GroupState.POOL_WAIT,))
_FAILED_LAUNCH = Wait(_FIRST_LAUNCH.early + _POOL_ENTRY.early, _FIRST_LAUNCH.open + _POOL_ENTRY.open, recurs=False)
_POOL_EXIT = Wait((*_POOL, GroupState.ASIDE, GroupState.PENDING), (GroupState.PENDING_WAIT,))
_SERVING = (GroupState.PENDING, GroupState.PENDING_WAIT, GroupState.IN_SERVICE, GroupState.ASIDE)
_POOL_RETURN = Wait(
    (*_SERVING, GroupState.POOL_PENDING, GroupState.TERMINATING), (GroupState.POOL_WAIT, GroupState.TERMINATING_WAIT)
)
# A load balancer can take an hour to let go, and the hook opens only then.
_TERMINATION = Wait(
    (*_SERVING, *_POOL, GroupState.TERMINATING, GroupState.REPLACING),
    (GroupState.TERMINATING_WAIT, GroupState.REPLACING_WAIT),
)
_SPOT = Wait((), (GroupState.TERMINATING_WAIT,))  # if the group opens its hook later, `release` answers it


def wait_of(record: Record) -> Wait:
    target = target_of(record.target)
    if PHASES[record.phase].hook != LAUNCH_HOOK:
        return {Target.TERMINATED: _TERMINATION, Target.POOL: _POOL_RETURN}.get(target, _SPOT)
    if record.phase != LAUNCH and target is not Target.POOL:
        return _POOL_EXIT
    if record.state == FAILED:
        return _FAILED_LAUNCH
    return _POOL_ENTRY if target is Target.POOL else _FIRST_LAUNCH


def wait_for_hook(kind: str) -> Wait:
    """Where a hook may be open with no run to answer it."""
    return _POOL_EXIT if kind == LAUNCH_HOOK else _POOL_RETURN


def may_be_open(wait: Wait, state: GroupState) -> bool:
    return state in wait.open or state in (GroupState.UNKNOWN, GroupState.UNLISTED)


def why_withhold_success(record: Record, target: Target, *, to_hook: bool) -> str:
    """Asked before each try, as the instance may have moved on since its verdict."""
    if target is Target.TERMINATED:
        return "the instance is being terminated"
    was_for_pool = target_of(record.target) is Target.POOL
    if to_hook:
        return "the instance is leaving the warm pool" if was_for_pool and target is Target.SERVICE else ""
    return "it is told when the instance leaves the warm pool" if was_for_pool or target is Target.POOL else ""
