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


def meeting(first: Call, second: Call, *, is_awaiting: bool, by_person: bool, by_cloud_init: bool) -> Meeting:
    if is_awaiting and not by_person and second.after_cloud_init != IMAGE:
        if first.after_cloud_init == IMAGE:
            return Meeting.RELIEVE
        is_repeat = second.after_cloud_init and second.config in ("", first.config)
        if by_cloud_init and not is_repeat:
            return Meeting.RELIEVE if second.after_cloud_init and not first.config else Meeting.FAIL
    return Meeting.NOTHING if second.after_cloud_init else Meeting.FOLLOW
