"""Those who call `run`: a stand-in for cloud-init, and a person. The calls themselves are the shipped code's."""

import math

from .faults import SECOND_RUN
from .userdata import ASKS_FOR_REBOOT, ENDS_WELL, FAILS, HANGS, IS_CUT_OFF

FIRST_STAGES_SECONDS = 1
REBOOT_DELAY = 20
LAUNCH_AGE = 3600  # the manual's


class CloudInit:
    """It runs the userdata, and knows what really came of that."""

    def __init__(self, world):
        self._world = world
        self._host = world.host
        self._userdata = world.setup.userdata
        self._ending = self._userdata.ending
        self._has_begun_userdata = False
        self._is_in_userdata = False
        self._is_reboot_due = False
        self.has_finished = False  # in this boot
        self.has_failed = False  # in any boot
        self.has_passed = False  # in some boot it ended, with no failure so far and no reboot to come

    @property
    def has_outcome(self):
        return self.has_finished and (self.has_failed or not self._is_reboot_due)

    def boot(self):
        self.has_finished = False
        self._is_reboot_due = False
        process = self._host.new_process("cloud-init")
        process.start_thread(lambda: self._work(process), FIRST_STAGES_SECONDS)

    def _work(self, process):
        if self._userdata.runs_at_every_boot or not self._has_begun_userdata:
            self._has_begun_userdata = True
            self._is_in_userdata = True
            self._run_userdata()
            self._is_in_userdata = False
        elif self._is_in_userdata:
            self._fail("was cut off, and does not run again")
        self.has_finished = True
        if not (self.has_failed or self._is_reboot_due):
            self.has_passed = True
        process.exit(0)

    def _run_userdata(self):
        clock = self._host.clock
        for call in self._userdata.calls:
            clock.sleep(call.pause)
            self._world.note("the userdata calls", call)
            process = _call_and_wait(self._world, call, "cloud-init", self._userdata.writes_to_console)
            # It goes on after a failed launch, so that the agent has to know of that by itself.
            if not process.outcome:
                self._fail("stops, as its call died")
                return
        clock.sleep(self._userdata.rest)
        self._end_userdata()

    def _end_userdata(self):
        ending = self._ending
        self._ending = ENDS_WELL  # or it would reboot at every boot
        self._world.note("the userdata", ending)
        if ending == FAILS:
            self.has_failed = True
        elif ending == ASKS_FOR_REBOOT:
            self._is_reboot_due = True
            boot = self._host.boots
            self._world.faults.expect_until(self._world.kernel.now + REBOOT_DELAY)
            self._world.kernel.later(REBOOT_DELAY, lambda: self._reboot(boot))
        elif ending == IS_CUT_OFF:
            self._reboot(self._host.boots)
        if ending in (HANGS, IS_CUT_OFF):
            self._host.clock.sleep(math.inf)

    def _reboot(self, boot):
        if self._host.boots != boot:
            return
        if self._host.state == "hibernated":
            self._world.kernel.later(REBOOT_DELAY, lambda: self._reboot(boot))
        else:
            self._world.faults.cause("reboot")

    def _fail(self, words):
        self._world.note("the userdata", words)
        self.has_failed = True


def run_by_hand(world, call, *, has_terminal):
    """A person, or a tool such as Run Command. Either tries again if the command dies."""
    host = world.host
    while True:
        world.clock.wait(lambda: host.state == "on", math.inf)
        needs_terminal = not _is_plainly_live(world)
        world.note("BY HAND", call, "from a terminal" if has_terminal or needs_terminal else "by a tool")
        process = _call_and_wait(world, call, "hand", has_terminal or needs_terminal)
        if process.outcome and process.outcome.record.state != "running":
            return
        world.clock.sleep(5)


def _is_plainly_live(world):
    """Until then, the manual takes a call with no terminal for a part of the userdata."""
    launch = world.judge.runs.get("launch")
    if launch and not launch.verdict:
        return False
    uptime = world.kernel.now - world.host.booted_at
    return world.cloud_init.has_finished or uptime > LAUNCH_AGE


def _call_and_wait(world, call, caller, has_terminal):
    if "launch" in world.judge.runs:
        world.faults.moment_came(SECOND_RUN)
    process = world.host.run(call, caller, has_terminal)
    world.kernel.current.process.clock.wait(lambda: not process.alive, math.inf)
    return process
