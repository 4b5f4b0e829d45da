"""One life, from the launch until all is quiet."""

import math
import time

from agent.host.shutdown import Shutdown

from .callers import LAUNCH_AGE, CloudInit, run_by_hand
from .disk import Disk
from .faults import Faults
from .group import Group
from .judge import Judge
from .kernel import Kernel, Timer
from .machine import Host
from .peers import Peers
from .userdata import PLAIN_RUN, STACK_FLAGS

EPOCH = 1_800_000_000
# All that is owed must arrive this soon after the last fault or move. The steps alone can take 140 s.
QUIET_SECONDS = 400
# A sick instance among others may wait for its next look, for new instances to prove themselves, and for sixty turns.
TURNS_SECONDS = 300 + 500 + 60 * 30


class World:
    def __init__(self, random, setup, faults):
        self.random = random
        self.setup = setup
        self.kernel = Kernel()
        self.disk = Disk()
        self.timeline = []
        self.calls = []
        self.ending = ""
        self.faults = Faults(self, faults)
        self.host = Host(self)
        self.group = Group(self)
        self.cloud_init = CloudInit(self)
        self.judge = Judge(self)
        self.peers = Peers(self)
        self.has_runtime = True
        self.is_sick = False
        self.spot = None
        self.spot_action = ""
        self.pending_time = EPOCH - 5
        self.spot_starts = 0
        self.clock = Timer(self.kernel)
        self.stays_off = False

    def add_peers(self, random):
        self.setup.add_peers(random)
        self.peers = Peers(self)

    def play(self):
        self.kernel.spawn("story", self.clock).start_thread(self._story)
        try:
            self.kernel.run(lambda: self.ending)
        finally:
            self.kernel.shut_down()

    def note(self, *event):
        self.timeline.append((self.kernel.now, event))

    def throttles(self, service):
        """Asked once for each call that arrives."""
        self.calls.append((self.kernel.now, service))
        return self.faults.active.get(f"{service} throttles")

    def wall_time(self):
        return EPOCH + self.kernel.now

    def end(self, why):
        self.note("the end:", why)
        self.ending = why

    def restart(self, *, in_good_order):
        """Return for how many seconds that disturbs the host."""

        def boot_if_off():
            if self.host.state == "off" and not self.stays_off:
                self.host.boot()

        def boot_soon():
            self.judge.disturbed_until = self.kernel.now + 9
            self.faults.expect_until(self.kernel.now + 9)
            self.kernel.later(8, boot_if_off)

        if in_good_order:
            self.host.shut_down(Shutdown.REBOOT, boot_soon)
        else:
            self.host.cut_power()
            boot_soon()
        return 12

    def reboot(self):
        """Reboot as a part of the story, and not as a fault."""
        self.restart(in_good_order=True)
        self.judge.disturbed_until = self.kernel.now + 12

    def power_off(self):
        """The userdata powers the host off. Nothing starts the instance again."""

        def end():
            self.judge.power_went()
            self.end("the userdata powered it off")

        self.judge.power_is_going()
        self.host.shut_down(Shutdown.POWER_OFF, end)

    def _story(self):
        setup = self.setup
        group = self.group
        if setup.has_group:
            group.launch()
        self.host.boot()
        self.clock.sleep(1)
        if setup.userdata.calls:
            self.clock.sleep(setup.userdata.calls[0].pause)
        if setup.visit_after is not None:
            person = self.kernel.spawn("person", self.clock)
            person.start_thread(lambda: run_by_hand(self, PLAIN_RUN, has_terminal=True), setup.visit_after)
        if setup.starts_in_pool:
            self._stay_in_pool()
        for act in setup.acts:
            self._rest()
            if not group.is_leaving:
                self.note("ACT", act)
                getattr(self, f"_{act.replace(' ', '_')}")()
        self.clock.sleep(12)
        self._until(self.judge.is_quiet)
        if why := self.judge.what_is_owed():
            self.judge.fail(4, f"{why}, {QUIET_SECONDS} s after the last fault")
        if not self._until(lambda: not self.host.is_running("run")):
            self.judge.fail(4, f"a `run` has not returned, {QUIET_SECONDS} s after the last fault")
        self.end("all is quiet")

    def _until(self, condition, extra_seconds=0):
        """Wait, and tell whether the condition came true in the time that is allowed once the faults have ended."""
        began = self.kernel.now
        while not condition():
            allowed = QUIET_SECONDS + extra_seconds
            launch = self.judge.runs.get("launch")
            if self.is_sick and launch and not launch.verdict:
                # A launch waits that long for its first check to pass.
                allowed += self.setup.deadline
            if self.kernel.now > max(began, self.faults.over_at, self.group.shown_since, self.group.since) + allowed:
                return False
            self.clock.sleep(3)
        return True

    def _rest(self):
        """Wait until the group has the instance where it wants it."""
        if not self._until(lambda: self.group.is_steady and self.host.state == "on"):
            if why := self.judge.what_is_owed():
                self.judge.fail(4, f"{why}, {QUIET_SECONDS} s after the last fault")
            self.end("it is held")
        self.clock.sleep(self.random.choice((0.5, 6, 18)))
        self._until(lambda: self.host.state == "on")

    def _stop(self, *, hibernate):
        self._until(lambda: self.host.state == "on")
        self.stays_off = True
        if hibernate:
            self.host.hibernate()
        else:
            self.host.shut_down(Shutdown.POWER_OFF)

    def _start(self):
        self.clock.wait(lambda: self.host.state != "stopping", math.inf)
        self.stays_off = False
        self.pending_time = self.wall_time()
        if self.host.state == "hibernated":
            self.host.wake()
        else:
            self.host.boot()

    def _stay_in_pool(self):
        self._rest()
        if self.group.is_leaving:
            return
        if self.setup.pool != "Running":
            self._stop(hibernate=self.setup.pool == "Hibernated")
        self.clock.sleep(25)
        self.clock.wait(lambda: self.host.state != "stopping", math.inf)
        if not self.group.is_leaving:
            self.group.enter_service()
            self.cloud_init.leave_pool()
        if self.setup.pool != "Running":
            self._start()

    def _pool(self):
        if self.group.services + self.setup.starts_in_pool > 1:  # A shorter stay in service can go unseen.
            self.clock.sleep(self.group.shown_since + 21 - self.kernel.now)
            self._until(lambda: self.host.state == "on")
        if self.setup.has_group and self.setup.pool and not self.group.is_leaving:
            self.group.return_to_pool()
            self._stay_in_pool()

    def _brief_visit(self):
        """The instance goes to a pool of running instances and is called back, all while IMDS is down."""
        self.faults.cause("IMDS is down", seconds=8)
        self.group.return_to_pool()
        self.clock.sleep(7)
        self.group.enter_service()

    def _reboot(self):
        self.reboot()

    def _standby(self):
        if self.setup.has_group:
            self.group.stand_by()
            self.clock.sleep(4)
            self.is_sick = True  # It is in standby to be worked on.
            self.clock.sleep(25)
            self.is_sick = False
            if not self.group.is_leaving:
                self.group.leave_standby()

    def _scale_in(self):
        if self.setup.has_group:
            self.group.terminate()

    def _replace_root(self):
        if self.setup.has_group:
            self.group.replace_root()

    def _announce_spot(self, action):
        self.spot_action = action
        at = self.wall_time() + 30
        self.spot = lambda: _timestamp(self.wall_time() + 30 if self.setup.spot_time_moves else at)
        self.clock.sleep(30)

    def _spot(self):
        self._announce_spot("terminate")
        self._scale_in()

    def _spot_lapses(self):
        """EC2 fails to terminate the instance, and IMDS goes on showing the notice."""
        self._announce_spot("terminate")
        self.spot_starts += 1
        self.clock.sleep(700)

    def _spot_stop(self):
        self._announce_spot("stop")
        if not self.group.is_leaving:
            self._stop(hibernate=self.random.random() < 0.5)
            self.judge.disturbed_until = self.kernel.now + 50
            self.clock.sleep(40)
            self.spot = None
            self.spot_starts = self.spot_starts + 1
            self._start()

    def _wait_an_hour(self):
        self.clock.sleep(LAUNCH_AGE + 60)

    def _run_by_hand(self):
        call = PLAIN_RUN
        if self.setup.has_stack and self.random.random() < 0.3:
            call = call._replace(flags=STACK_FLAGS)
        run_by_hand(self, call, has_terminal=self.random.random() < 0.5)

    def _send_again(self):
        """The stack has refused for so long that the agent has given up. Now the role is mended."""
        self.clock.sleep(self.faults.over_at - self.kernel.now)
        self._run_by_hand()

    def _blip(self):
        self.is_sick = True
        self.clock.sleep(self.random.choice((5, 14, 20)))
        self.is_sick = False

    def _sicken(self):
        self._until(self.judge.is_quiet)
        self.clock.sleep(14)
        self.is_sick = True
        if not self.setup.health or not self.setup.has_group:
            return

        self.peers.begin_trouble()
        extra_seconds = self.setup.health["deadline"]  # After a reboot, the application has that long to start.
        if self.setup.peers:
            extra_seconds += TURNS_SECONDS
        if not self._until(lambda: self.group.is_leaving, extra_seconds):
            self.judge.was_not_removed()


def _timestamp(seconds):
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))
