"""Where a run stands, and what each process does about that."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

from agent.promise.phases import PHASES
from agent.promise.record import RUNNING, SUCCEEDED, Record


class Standing(Enum):
    ABSENT = auto()  # There is no record.
    FOREIGN = auto()  # Another instance stored it, as in an image.
    DAMAGED = auto()  # The record cannot be parsed.
    QUEUED = auto()  # It is on its way to a runner.
    RUNNING = auto()  # It has no verdict, and its owner lives.
    FROZEN = auto()  # Its owner lives, but is past its time.
    STOPPING = auto()  # It has no verdict and no owner, as the system is going down.
    SUSPENDED = auto()  # It has no verdict, and is from an earlier boot.
    ORPHANED = auto()  # It has no verdict and no owner, in this boot: it has failed.
    DELIVERING = auto()  # It has a verdict, and its owner is sending that.
    OWING = auto()  # It has a verdict that is still to be sent, and no owner.
    CLOSED = auto()  # Nothing is owed.


class Facts(NamedTuple):
    boot: str
    now: float  # By the monotonic clock.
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
    if record.state == RUNNING:
        return _standing_without_verdict(record, facts)
    return _standing_with_verdict(record, facts)


def _standing_without_verdict(record: Record, facts: Facts) -> Standing:
    if record.boot != facts.boot:
        return Standing.SUSPENDED

    is_in_time = facts.now <= record.kill_at
    if _awaits_runner(record):  # Its owner is then only the process that queued it.
        if is_in_time:
            return Standing.QUEUED
    elif facts.owner_alive:
        return Standing.RUNNING if is_in_time else Standing.FROZEN

    has_next_boot = facts.stopping and not record.powers_off
    if has_next_boot:
        return Standing.STOPPING
    if PHASES[record.phase].restarts and is_in_time:
        return Standing.QUEUED
    return Standing.ORPHANED


def _standing_with_verdict(record: Record, facts: Facts) -> Standing:
    has_owner = record.delivery_boot == facts.boot and facts.owner_alive
    if not has_owner:
        return Standing.OWING
    is_in_time = facts.now <= record.kill_at
    return Standing.DELIVERING if is_in_time else Standing.FROZEN


def _awaits_runner(record: Record) -> bool:
    return record.queued and record.handed_over


def is_foreign(record: Record, firmware_id: str, instance_id: str = "") -> bool:
    """Whether the record is known to be another instance's. Each id is empty if it is not known."""
    # A success with no instance id was had with IMDS turned off, as an image builder might.
    if instance_id and (record.instance_id or record.state == SUCCEEDED):
        return instance_id != record.instance_id
    if not firmware_id:
        return False
    return firmware_id not in (record.firmware_id, record.instance_id)


class Role(Enum):
    """Who wants the run."""

    USERDATA = auto()  # `run`, for the launch, which happens once.
    STARTER = auto()  # Whoever starts any other phase, in place of its last run.
    RUNNER = auto()
    GUARD = auto()
    REPLACEMENT = auto()  # `run`, in place of a launch that has only been awaiting cloud-init.


class Action(Enum):
    BEGIN = auto()  # Store a new run.
    TAKE_UP = auto()  # Go on with its steps.
    FAIL = auto()  # Store a failure, and send it.
    DELIVER = auto()  # Send the stored verdict.
    KILL = auto()  # Kill its owner.
    WAIT = auto()
    LEAVE = auto()


BEGIN = Action.BEGIN
TAKE_UP = Action.TAKE_UP
FAIL = Action.FAIL
DELIVER = Action.DELIVER
KILL = Action.KILL
WAIT = Action.WAIT
LEAVE = Action.LEAVE

_COLUMNS = (Role.USERDATA, Role.STARTER, Role.RUNNER, Role.GUARD)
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


def action(role: Role, run_standing: Standing, record: Record | None) -> Action:
    """What the table says, with its two exceptions."""
    if role is Role.REPLACEMENT:
        if run_standing in (Standing.QUEUED, Standing.SUSPENDED):
            return BEGIN
        role = Role.USERDATA

    is_late_runner = role is Role.RUNNER and run_standing is Standing.ORPHANED
    if is_late_runner and record and _awaits_runner(record):
        return TAKE_UP  # No step has begun, and no guard has failed the run.

    row = _ACTIONS[run_standing]
    column = _COLUMNS.index(role)
    return row[column]
