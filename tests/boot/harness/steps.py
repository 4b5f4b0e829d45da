"""Steps that let a test choose its moment."""

from __future__ import annotations

from .guest import Guest

# Says that it has started, then runs until the test lets it go.
HOLD = "touch /run/held; until [ -e /root/released ]; do sleep 0.1; done"


def wait_until_held(guest: Guest) -> None:
    guest.wait_for_file("/run/held")


def release(guest: Guest) -> None:
    guest.run("touch /root/released")
