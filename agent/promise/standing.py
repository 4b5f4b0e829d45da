"""Where a run stands, and what each process does about that."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

from agent.promise.record import RUNNING, SUCCEEDED, Record


class Standing(Enum):
    ABSENT = auto()
    FOREIGN = auto()  # another instance stored it, as in an image
    DAMAGED = auto()
    QUEUED = auto()  # on its way to a runner
    RUNNING = auto()
    FROZEN = auto()  # its owner lives, but is past its time
    STOPPING = auto()  # no verdict and no owner, as the system is going down
    SUSPENDED = auto()  # no verdict, from an earlier boot
    ORPHANED = auto()  # no verdict and no owner, in this boot: it has failed
    DELIVERING = auto()
    OWING = auto()  # a verdict still to be sent, and no owner
    CLOSED = auto()


class Facts(NamedTuple):
    boot: str
    now: float  # monotonic
    firmware_id: str = ""
    owner_alive: bool = False
    stopping: bool = False
    damaged: bool = False


def standing(record: Record | None, facts: Facts) -> Standing:
    if record is None:
        return Standing.DAMAGED if facts.damaged else Standing.ABSENT
    if is_foreign(record, facts.firmware_id):
        return Standing.FOREIGN
    if not record.owes:
        return Standing.CLOSED
    in_time = facts.now <= record.kill_at
    if record.state != RUNNING:
        if record.delivery_boot != facts.boot or not facts.owner_alive:
            return Standing.OWING
        return Standing.DELIVERING if in_time else Standing.FROZEN
    if record.boot != facts.boot:
        return Standing.SUSPENDED
    is_queued = record.queued and record.handed_over  # its owner is then only the one who queued it
    if is_queued and in_time:
        return Standing.QUEUED
    if facts.owner_alive and not is_queued:
        return Standing.RUNNING if in_time else Standing.FROZEN
    has_next_boot = facts.stopping and not record.powers_off
    return Standing.STOPPING if has_next_boot else Standing.ORPHANED


def is_foreign(record: Record, firmware_id: str, instance_id: str = "") -> bool:
    """Not knowing is not a yes."""
    # A success with no instance id was had with IMDS turned off, as an image builder might.
    if instance_id and (record.instance_id or record.state == SUCCEEDED):
        return instance_id != record.instance_id
    return bool(firmware_id) and firmware_id not in (record.firmware_id, record.instance_id)


class Role(Enum):
    USERDATA = 0  # `run`: the launch happens once
    STARTER = 1  # of any other phase, in place of its last run
    RUNNER = 2
    GUARD = 3
    RELIEF = 4  # `run`, in place of a launch that has only been awaiting cloud-init


class Action(Enum):
    BEGIN = auto()
    TAKE_UP = auto()  # its steps
    FAIL = auto()
    DELIVER = auto()
    KILL = auto()  # its owner
    WAIT = auto()
    LEAVE = auto()


BEGIN, TAKE_UP, FAIL, DELIVER, KILL, WAIT, LEAVE = Action

# fmt: off
_ACTIONS = {
    #                     USERDATA STARTER RUNNER   GUARD
    Standing.ABSENT:     (BEGIN,   BEGIN,  LEAVE,   LEAVE),
    Standing.FOREIGN:    (BEGIN,   BEGIN,  LEAVE,   LEAVE),
    Standing.DAMAGED:    (FAIL,    BEGIN,  FAIL,    FAIL),
    Standing.QUEUED:     (WAIT,    WAIT,   TAKE_UP, WAIT),
    Standing.RUNNING:    (WAIT,    WAIT,   LEAVE,   WAIT),
    Standing.FROZEN:     (WAIT,    KILL,   LEAVE,   KILL),
    Standing.STOPPING:   (LEAVE,   LEAVE,  LEAVE,   LEAVE),
    Standing.SUSPENDED:  (TAKE_UP, BEGIN,  TAKE_UP, LEAVE),
    Standing.ORPHANED:   (FAIL,    BEGIN,  FAIL,    FAIL),
    Standing.DELIVERING: (WAIT,    KILL,   LEAVE,   WAIT),
    Standing.OWING:      (DELIVER, BEGIN,  DELIVER, DELIVER),
    Standing.CLOSED:     (LEAVE,   BEGIN,  LEAVE,   LEAVE),
}
# fmt: on


def action(role: Role, found: Standing, record: Record | None) -> Action:
    if role is Role.RUNNER and found is Standing.ORPHANED and record and record.queued and record.handed_over:
        return TAKE_UP  # late, but no step has begun, and no guard has failed it
    if role is Role.RELIEF:
        return BEGIN if found in (Standing.QUEUED, Standing.SUSPENDED) else action(Role.USERDATA, found, record)
    return _ACTIONS[found][role.value]
