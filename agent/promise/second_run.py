"""What a `run` does about a launch that is there already. One that awaits cloud-init must not be waited for by it."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple

LINE, IMAGE = "line", "image"  # who asked to await cloud-init: `run` in the userdata, or `install`
CLAIM = "claim"  # the lock, and the note, by which a second `run` speaks to the launch


class Call(NamedTuple):
    after_cloud_init: str = ""
    config: str = ""  # if it names one


class Meeting(Enum):
    FOLLOW = "follow"  # wait for its verdict, and exit with that
    NOTHING = "nothing"
    RELIEVE = "relieve"  # it steps aside, and the second becomes the launch
    FAIL = "fail"  # one of the two would never run, so the launch must not succeed


def meeting(first: Call, second: Call, *, is_awaiting: bool, by_person: bool, adds_anything: bool) -> Meeting:
    if not is_awaiting or by_person or second.after_cloud_init == IMAGE:
        return Meeting.NOTHING if second.after_cloud_init else Meeting.FOLLOW
    if first.after_cloud_init == IMAGE:
        return Meeting.RELIEVE
    if not second.after_cloud_init or len({first.config, second.config} - {""}) > 1:
        return Meeting.FAIL
    return Meeting.RELIEVE if adds_anything else Meeting.NOTHING
