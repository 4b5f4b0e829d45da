"""What Auto Scaling says of an instance: where it is taking it, and which lifecycle state it is in."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

from agent.promise import bounds
from agent.promise.record import Record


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
POOLED = (GroupState.POOL_PENDING, GroupState.POOL_WAIT, GroupState.IN_POOL)
LEAVING = (GroupState.TERMINATING, GroupState.TERMINATING_WAIT, GroupState.TERMINATED)


def state_of(text: str | None) -> GroupState:
    if text is None:
        return GroupState.UNKNOWN
    if text.endswith("Retained"):
        return GroupState.TERMINATED
    return _STATES.get(text, GroupState.UNKNOWN)


class Sighting(NamedTuple):
    """What IMDS, the tags and the group have said of the instance. The group is asked only if IMDS leaves a doubt."""

    target: str | None  # This is IMDS's target state: empty if it has none, and None if it did not answer.
    state: GroupState = GroupState.UNKNOWN  # This is the group's own answer.
    tagged: bool | None = None  # Whether a tag names a group. It is None where IMDS shows no tags.
    denied: bool = False  # The role may not ask the group.
    age: float = 0  # The instance's age when IMDS last said that it has no target.
    asked_for: float = 0  # How long the group has failed to answer.


def destination(seen: Sighting) -> str | None:
    """The target to act on, in IMDS's words; empty outside a group, and None while it is not known."""
    if seen.target:
        return seen.target
    if seen.state in POOLED:
        return "Warmed:"
    if seen.state in LEAVING:
        return "Terminated"
    if seen.state not in (GroupState.UNKNOWN, GroupState.UNLISTED):
        return "InService"

    if seen.tagged:  # A tag names a group, which has not answered or does not list the instance yet.
        return None
    if seen.state is GroupState.UNLISTED:
        return ""

    # IMDS shows no target, but is late to show one on a new instance. So the instance counts as outside any group
    # only once it is too old for that, and nothing more can be learnt from the group.
    is_known_untagged = seen.tagged is False  # None would mean that IMDS shows no tags.
    has_asked_long_enough = seen.asked_for >= bounds.SEARCH
    is_group_no_help = is_known_untagged or seen.denied or has_asked_long_enough
    if seen.age >= bounds.TARGET_LAG and is_group_no_help:
        return ""
    return None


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
