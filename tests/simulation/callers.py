"""Those who call `run`: a stand-in for cloud-init, and a person. The calls themselves are the shipped code's."""

import math

from agent.host.shutdown import Shutdown

from . import userdata
from .faults import SECOND_RUN, USERDATA_END
from .userdata import ENDS_WELL

FIRST_STAGES_SECONDS = 1
SHUTDOWN_DELAY = 20
LAUNCH_AGE = 3600  # This number is the manual's.

_SHUTDOWN_NOW = {
    userdata.REBOOTS: Shutdown.REBOOT,
    userdata.REBOOTS_AND_FAILS: Shutdown.REBOOT,
    userdata.POWERS_OFF: Shutdown.POWER_OFF,
    userdata.POWERS_OFF_AND_FAILS: Shutdown.POWER_OFF,
}
_SHUTDOWN_SOON = {userdata.ASKS_FOR_REBOOT: Shutdown.REBOOT, userdata.ASKS_FOR_POWER_OFF: Shutdown.POWER_OFF}
_EXITS_1 = (userdata.FAILS, userdata.REBOOTS_AND_FAILS, userdata.POWERS_OFF_AND_FAILS)


class CloudInit:
    """It runs the userdata, and knows what really came of that."""

    def __init__(self, world):
        self._world = world
        self._host = world.host
        self._userdata = world.setup.userdata
        self._ending = self._userdata.ending
        self._ending_after_pool = self._userdata.ending_after_pool
        self._has_begun_userdata = False
        self.is_in_userdata = False  # It stays true if the last boot ended in the userdata.
        self.has_finished = False  # This is about the present boot.
        self.has_failed = False  # The userdata's latest run decides.
        self.is_end_unseen = False  # A second `run` stopped the wait before the userdata had ended.
        self.asked_for = None  # This is the shutdown that the userdata has asked for in this boot, for now or soon.
        self.passed_in = 0  # This is the last boot in which it ended with no failure, and with no reboot to come.
        self.endings = []  # The userdata has come to these endings.
        self.reboots = 0  # The userdata has called for this many, and the launch must outlast them.

    def boot(self):
        self.has_finished = False
        self.asked_for = None
        process = self._host.new_process("cloud-init")
        process.start_thread(lambda: self._work(process), FIRST_STAGES_SECONDS)

    def leave_pool(self):
        if self._ending == ENDS_WELL:
            self._ending = self._ending_after_pool
            self._ending_after_pool = ENDS_WELL

    def _work(self, process):
        if self._userdata.runs_at_every_boot or not self._has_begun_userdata:
            self._has_begun_userdata = True
            self.has_failed = False
            self.is_in_userdata = True
            self._run_userdata()
        elif self.is_in_userdata:
            self._fail("was cut off, and does not run again")
        self.is_in_userdata = False
        self.has_finished = True
        if not self.has_failed and self.asked_for is not Shutdown.REBOOT:
            self.passed_in = self._host.boots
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
        world = self._world
        ending = self._ending
        self._ending = ENDS_WELL  # Otherwise it would reboot at every boot.
        self.endings.append(ending)
        world.note("the userdata", ending)
        if ending != ENDS_WELL:
            world.faults.moment_came(USERDATA_END)
        boot = self._host.boots
        if ending in _SHUTDOWN_SOON:
            self.asked_for = _SHUTDOWN_SOON[ending]
            world.faults.expect_until(world.kernel.now + SHUTDOWN_DELAY + 1)
            world.kernel.later(SHUTDOWN_DELAY, lambda: self._shut_down(boot))
        elif ending in _SHUTDOWN_NOW:
            self.asked_for = _SHUTDOWN_NOW[ending]
            self._shut_down(boot)
            self._host.clock.sleep(world.random.choice((0.05, 0.5, 5)))  # The script's last lines run.
        elif ending == userdata.IS_CUT_OFF:
            world.faults.cause("reboot")
        if ending in (userdata.HANGS, userdata.IS_CUT_OFF):
            self._host.clock.sleep(math.inf)
        self.has_failed = ending in _EXITS_1

    def _shut_down(self, boot):
        world = self._world
        if self._host.boots != boot or self._host.state in ("stopping", "off"):
            return
        if self._host.state == "hibernated":
            world.kernel.later(SHUTDOWN_DELAY, lambda: self._shut_down(boot))
        elif self.asked_for is Shutdown.POWER_OFF:
            world.power_off()
        else:
            # An image's unit may not have started yet, and then nothing holds the reboot up.
            if self._userdata.calls or self._host.has_hold:
                self.reboots += 1
            world.reboot()

    def _fail(self, message):
        self._world.note("the userdata", message)
        self.has_failed = True


def run_by_hand(world, call, *, has_terminal):
    """Call `run` as a person does, or a tool such as Run Command. Either tries again if the command dies."""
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
