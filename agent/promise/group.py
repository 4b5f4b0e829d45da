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
    NONE = auto()  # The instance is in no group, or IMDS is late.
    SERVICE = auto()
    POOL = auto()
    ASIDE = auto()  # It is on standby, or detached.
    TERMINATED = auto()


def target_of(text: str | None) -> Target:
    """Parse IMDS's target state. That is empty if IMDS has none, and None if it did not answer."""
    if text is None:
        return Target.UNKNOWN
    if not text:
        return Target.NONE
    if text.endswith("Terminated"):
        return Target.TERMINATED
    if text.startswith("Warmed:"):
        return Target.POOL
    if text == "InService":
        return Target.SERVICE
    return Target.ASIDE


class GroupState(Enum):
    """The lifecycle state. Those that the agent treats alike share a member."""

    UNKNOWN = ("?",)  # The group could not be asked, or named a state that is new.
    UNLISTED = ("",)
    PENDING = ("Pending",)
    PENDING_WAIT = ("Pending:Wait",)
    IN_SERVICE = ("Pending:Proceed", "InService")
    ASIDE = ("EnteringStandby", "Standby", "Detaching", "Detached", "Quarantined")
    POOL_PENDING = ("Warmed:Pending",)
    POOL_WAIT = ("Warmed:Pending:Wait",)  # For the launch hook on a first entry, the termination hook on a return.
    IN_POOL = ("Warmed:Pending:Proceed", "Warmed:Stopped", "Warmed:Running", "Warmed:Hibernated")
    TERMINATING = ("Terminating", "Warmed:Terminating")
    TERMINATING_WAIT = ("Terminating:Wait", "Warmed:Terminating:Wait")
    TERMINATED = ("Terminating:Proceed", "Terminated", "Warmed:Terminating:Proceed", "Warmed:Terminated")
    REPLACING = ("ReplacingRootVolume",)
    REPLACING_WAIT = ("ReplacingRootVolume:Wait",)  # For the termination hook.
    REPLACED = ("ReplacingRootVolume:Proceed", "RootVolumeReplaced")  # The launch hook comes next.


_STATES = {name: state for state in GroupState for name in state.value}
_REPLACEMENT = (GroupState.REPLACING, GroupState.REPLACING_WAIT, GroupState.REPLACED)
_POOL = (GroupState.POOL_PENDING, GroupState.POOL_WAIT, GroupState.IN_POOL)
LEAVING = (GroupState.TERMINATING, GroupState.TERMINATING_WAIT, GroupState.TERMINATED)


def state_of(text: str | None) -> GroupState:
    if text is None:
        return GroupState.UNKNOWN
    if text.endswith("Retained"):
        return GroupState.TERMINATED
    return _STATES.get(text, GroupState.UNKNOWN)


class Sighting(NamedTuple):
    """All that is known of the instance's place. The group is asked only if IMDS leaves a doubt."""

    target: str | None
    state: GroupState = GroupState.UNKNOWN
    tagged: bool | None = None  # Whether a tag names a group. It is None where IMDS shows no tags.
    denied: bool = False  # The role may not ask the group.
    age: float = 0  # The instance's age when IMDS last said that it has no target.
    asked_for: float = 0  # How long the group has failed to answer.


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

    if seen.tagged:  # A tag names a group, which has not answered or does not list the instance yet.
        return None
    if seen.state is GroupState.UNLISTED:
        return ""

    # Only IMDS's silence is left. It is believed once it is too old to be lag, and the group has had its chance.
    is_known_untagged = seen.tagged is False  # None would mean that IMDS shows no tags.
    has_asked_long_enough = seen.asked_for >= bounds.SEARCH
    has_had_chance = is_known_untagged or seen.denied or has_asked_long_enough
    if seen.age >= bounds.TARGET_LAG and has_had_chance:
        return ""
    return None


class Wait(NamedTuple):
    """The wait that a run answers. In any state that is not named, it is over."""

    early: tuple[GroupState, ...]  # The states in which its hook is yet to open.
    open: tuple[GroupState, ...]
    recurs: bool = True  # Its hook may since have opened for another wait, so the state is asked first.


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
    early=(*_POOL, GroupState.ASIDE, GroupState.PENDING),
    open=(GroupState.PENDING_WAIT,),
)
_POOL_RETURN = Wait(
    early=(*_SERVING, GroupState.POOL_PENDING, GroupState.TERMINATING),
    open=(GroupState.POOL_WAIT, GroupState.TERMINATING_WAIT),
)
# A load balancer can take an hour to let go, and the hook opens only then.
_TERMINATION = Wait(
    early=(*_SERVING, *_POOL, GroupState.TERMINATING, GroupState.REPLACING),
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
    return wait_for_drain(target)


def wait_for_drain(target: Target) -> Wait:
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


def wait_for_hook(kind: str) -> Wait:
    """Where a hook of that kind may be open with no run to answer it."""
    return _POOL_EXIT if kind == LAUNCH_HOOK else _POOL_RETURN


def may_be_open(wait: Wait, state: GroupState) -> bool:
    return state in wait.open or state in (GroupState.UNKNOWN, GroupState.UNLISTED)


def why_withhold_success(record: Record, target: Target, *, to_hook: bool) -> str:
    """Empty if the success may be sent. It is asked before each try, as the instance may have moved on since."""
    if target is Target.TERMINATED:
        return "the instance is being terminated"

    was_for_pool = target_of(record.target) is Target.POOL
    if to_hook:
        if was_for_pool and target is Target.SERVICE:
            return "the instance is leaving the warm pool"
        return ""
    if was_for_pool or target is Target.POOL:
        return "it is told when the instance leaves the warm pool"
    return ""
