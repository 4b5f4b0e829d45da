"""How a launch can be started: what the userdata calls, whether the image has the flag, and who comes by hand."""

from typing import NamedTuple

from agent.promise.second_run import LINE
from agent.state.request import Listening, Request

CONFIG = "web.yaml"
HANDLE_FLAG = Listening(wait_handle="https://handle")
STACK_FLAGS = Listening(stack="web", resource="Group")

# How the userdata ends, once it has made its calls.
ENDS_WELL = "ends well"
FAILS = "fails"
HANGS = "hangs"
IS_CUT_OFF = "is cut off by a reboot"
ASKS_FOR_REBOOT = "ends well, and asks for a reboot"
ASKS_FOR_POWER_OFF = "ends well, and asks for a power-off"
REBOOTS = "calls reboot, and exits 0"
REBOOTS_AND_FAILS = "calls reboot, and exits 1"
POWERS_OFF = "calls poweroff, and exits 0"
POWERS_OFF_AND_FAILS = "calls poweroff, and exits 1"

HARMLESS_ENDINGS = (ENDS_WELL, ASKS_FOR_REBOOT, REBOOTS)
POWER_OFFS = (POWERS_OFF, POWERS_OFF_AND_FAILS, ASKS_FOR_POWER_OFF)


class Call(NamedTuple):
    """One `bootstrap-agent run`."""

    config: str = CONFIG
    after_cloud_init: str = ""
    detach: bool = False
    flags: Listening = Listening()
    pause: float = 0  # The work before the call takes this long.

    @property
    def request(self):
        return Request(self.config, flags=self.flags, after_cloud_init=self.after_cloud_init)


PLAIN_RUN = Call()
DETACHED_RUN = Call(detach=True)
THE_LINE = Call("", LINE)
LINE_WITH_CONFIG = Call(CONFIG, LINE)
LINE_WITH_OTHER_CONFIG = Call("other.yaml", LINE)
LINE_WITH_FLAG = Call("", LINE, flags=HANDLE_FLAG)


class Userdata(NamedTuple):
    calls: tuple = (PLAIN_RUN,)
    rest: float = 0  # The work after the last call takes this long.
    ending: str = ENDS_WELL
    runs_at_every_boot: bool = False
    ending_after_pool: str = ENDS_WELL  # This is for the first boot out of a warm pool, if it runs then.
    writes_to_console: bool = False  # The console is a terminal.
    image_flag_after: float = -1  # If the image has the flag, its unit starts this long after each boot.

    @property
    def has_image_flag(self):
        return self.image_flag_after >= 0

    @property
    def is_awaited(self):
        """Tell whether the manual says that the launch's verdict covers all of it."""
        if self.calls:
            return bool(self.calls[0].after_cloud_init)
        return self.has_image_flag

    @property
    def may_power_off(self):
        return self.ending in POWER_OFFS or self.ending_after_pool in POWER_OFFS

    @property
    def configs(self):
        return {call.config for call in self.calls if call.config}

    @property
    def contradicts_itself(self):
        """Tell whether the manual says that its second call fails the launch."""
        has_plain_run = any(not call.after_cloud_init for call in self.calls)
        return self.is_awaited and (has_plain_run or len(self.configs) > 1)


_WITHOUT_IMAGE_FLAG = (
    *[(THE_LINE,), (LINE_WITH_CONFIG,), (DETACHED_RUN,)] * 2,
    (PLAIN_RUN,),
    (THE_LINE, THE_LINE),
    (THE_LINE, LINE_WITH_CONFIG),
    (LINE_WITH_CONFIG, LINE_WITH_FLAG),
    (LINE_WITH_CONFIG, LINE_WITH_OTHER_CONFIG),
    (THE_LINE, PLAIN_RUN),
    (THE_LINE, DETACHED_RUN),
    (PLAIN_RUN, THE_LINE),
    (DETACHED_RUN, THE_LINE),
    (DETACHED_RUN, PLAIN_RUN),
    (PLAIN_RUN, Call(flags=STACK_FLAGS)),
)
_WITH_IMAGE_FLAG = ((), (), (PLAIN_RUN,), (DETACHED_RUN,), (LINE_WITH_CONFIG,), (THE_LINE, LINE_WITH_FLAG))


def draw_userdata(random, has_stack):
    has_image_flag = random.random() < 0.3
    shape = random.choice(_WITH_IMAGE_FLAG if has_image_flag else _WITHOUT_IMAGE_FLAG)
    calls = []
    for call in shape:
        if call.flags == STACK_FLAGS and not has_stack:
            continue
        # Nothing sends heartbeats before the first call, so that one comes early.
        pause = random.choice((0, 0.2, 2, 9) if calls else (0, 0.2, 2))
        calls.append(call._replace(pause=pause))
    return Userdata(
        calls=tuple(calls),
        rest=random.choice((0, 0.1, 2, 9, 35)),
        ending=random.choice((ENDS_WELL,) * 8 + (FAILS, HANGS, IS_CUT_OFF, ASKS_FOR_REBOOT)),
        runs_at_every_boot=random.random() < 0.3,
        writes_to_console=random.random() < 0.1,
        image_flag_after=random.choice((0, 1, 1.1, 3)) if has_image_flag else -1,
    )


def draw_endings(random, userdata):
    """The same calls, in a script that reboots, powers off, or ends otherwise on the way out of a warm pool."""
    reboots = (REBOOTS, REBOOTS, REBOOTS_AND_FAILS, ASKS_FOR_REBOOT)
    power_offs = (POWERS_OFF, *POWER_OFFS)
    if random.random() < 0.6:
        return userdata._replace(ending=random.choice((*reboots, *power_offs)))
    return userdata._replace(
        ending=random.choice((ENDS_WELL, ENDS_WELL, REBOOTS)),
        runs_at_every_boot=True,
        ending_after_pool=random.choice((ENDS_WELL, ENDS_WELL, FAILS, FAILS, HANGS, IS_CUT_OFF, *reboots, *power_offs)),
    )
