"""What a second `run` does about a launch that is there already.

A launch that awaits cloud-init is waiting for the userdata. A `run` in that userdata must not wait for it in turn.
"""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple

# Who asked to await cloud-init.
LINE = "line"  # `run --after-cloud-init`, in the userdata.
IMAGE = "image"  # `install --after-cloud-init`, in the image.

CLAIM = "claim"  # The name of the lock, and of the note, by which a second `run` speaks to the launch.


class Call(NamedTuple):
    after_cloud_init: str = ""  # LINE, IMAGE or empty.
    config: str = ""  # Empty if the call names none.


class SecondRunAction(Enum):
    """The values are stored in the claim's note."""

    FOLLOW = "follow"  # Wait for the launch's verdict, and exit with that.
    RETURN = "nothing"  # Leave the launch as it is, and exit at once.
    REPLACE = "relieve"  # The launch steps aside, and the second `run` becomes the launch.
    FAIL = "fail"  # One of the two would never run, so the launch must not succeed.


def second_run_action(
    first: Call, second: Call, *, is_awaiting: bool, by_person: bool, adds_anything: bool
) -> SecondRunAction:
    """`is_awaiting` is about the first call. `by_person` and `adds_anything` are about the second."""
    is_from_userdata = not by_person and second.after_cloud_init != IMAGE
    would_deadlock = is_awaiting and is_from_userdata
    if not would_deadlock:
        return SecondRunAction.RETURN if second.after_cloud_init else SecondRunAction.FOLLOW

    if first.after_cloud_init == IMAGE:
        return SecondRunAction.REPLACE

    names_another_config = first.config and second.config and first.config != second.config
    if not second.after_cloud_init or names_another_config:
        return SecondRunAction.FAIL
    return SecondRunAction.REPLACE if adds_anything else SecondRunAction.RETURN
