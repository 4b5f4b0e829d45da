"""The instance's life in an Auto Scaling group, as AWS's user guide gives it, and IMDS's late view of that."""

import math

from .balancer import Balancer

LAUNCH = "bootstrap-launch"
TERMINATION = "bootstrap-drain"
OTHER = "deploy"


class Group:
    def __init__(self, world):
        self.world = world
        self.kernel = world.kernel
        self.setup = world.setup
        self.balancer = Balancer(world, self)
        self.state = ""
        self.target = ""
        self.since = 0.0
        # This is the target that IMDS shows, which may lag.
        self.shown = ""
        self.shown_since = 0.0
        self.open = {}  # This maps each open hook to the time at which it times out.
        self.opened_at = 0.0
        self.closed_at = 0.0
        self._wait = ""
        self.is_deregistering = False  # It is on its way out of service, and the termination hook is yet to open.
        self.openings = 0  # This counts the openings of the launch hook.
        self.services = 0  # This counts how often it has headed into service.

    def launch(self):
        setup = self.setup
        if setup.starts_in_pool:
            target = f"Warmed:{setup.pool}"
            pending = "Warmed:Pending"
        else:
            target = "InService"
            pending = "Pending"

        def finish_replacing():
            self._enter("RootVolumeReplaced")
            self._then(4, lambda: self._begin(pending))

        self._head_for(target, setup.target_lag)
        if setup.replaces_root:
            self._enter("ReplacingRootVolume:Proceed")
            self._then(4, finish_replacing)
        else:
            self._begin(pending)

    def enter_service(self):
        self._head_for("InService")
        self._begin("Pending")

    def stand_by(self):
        self._head_for("Standby")
        self._enter("Standby")

    def leave_standby(self):
        self._head_for("InService")
        if self.setup.standby_opens_hook:
            self._begin("Pending")
        else:
            self._enter("InService")

    def return_to_pool(self):
        self._head_for(f"Warmed:{self.setup.pool}")
        self._begin("Warmed:Pending", TERMINATION)

    def terminate(self):
        if not self.is_leaving:
            prefix = "Warmed:" if self.state.startswith("Warmed:") else ""
            self._head_for(f"{prefix}Terminated")
            self._begin(f"{prefix}Terminating", TERMINATION)

    def replace_root(self):
        self._head_for("Terminated")
        self._begin("ReplacingRootVolume", TERMINATION)

    @property
    def is_leaving(self):
        return self.target.endswith("Terminated")

    @property
    def is_steady(self):
        return self.state == self.target

    def heartbeat(self, hook):
        self.open[hook] = self.kernel.now + self.setup.hook_timeout

    def close(self, hook, result):
        del self.open[hook]
        self.closed_at = self.kernel.now
        if result == "ABANDON" and hook == LAUNCH:
            self.terminate()
        elif result == "ABANDON" and self.setup.retains:
            self.world.end("it was retained")
        elif not self.open:
            self._proceed()

    def _head_for(self, target, lag=None):
        self.target = target
        if target == "InService":
            self.services += 1

        def show():
            if self.target == target:
                self.shown = target
                self.shown_since = self.kernel.now
                self.world.note("IMDS shows", target)

        if lag is None:
            lag = self.world.random.choice((0, 0, 3))
        self.kernel.later(lag, show)

    def _begin(self, state, hook=LAUNCH):
        # The balancer lets go of the instance before the termination hook opens.
        delay = self.balancer.seconds_to_let_go() if hook == TERMINATION else 0
        self._enter(state)
        self.is_deregistering = hook == TERMINATION
        self._then(delay + self.world.random.choice((0.1, 0.1, 4, 12)), lambda: self._open(hook))

    def _open(self, hook):
        self._wait = self.state
        # Someone else's launch hook opens together with ours.
        opening = (LAUNCH, OTHER) if hook == LAUNCH else (hook,)
        hooks = [name for name in self.setup.hooks if name in opening]
        if not hooks:
            self._proceed()
            return

        self._enter(f"{self.state}:Wait")
        self.open = dict.fromkeys(hooks, math.inf)
        self.opened_at = self.kernel.now
        if OTHER in hooks:
            self._then(self.setup.other_hook_seconds, lambda: self.close(OTHER, "CONTINUE"))
        if hook in hooks:
            if hook == LAUNCH:
                self.openings += 1
            self.heartbeat(hook)
            self._time_out(hook)

    def _time_out(self, hook):
        if hook not in self.open:
            return
        if self.kernel.now < self.open[hook]:
            self._then(self.open[hook] - self.kernel.now + 0.001, lambda: self._time_out(hook))
            return
        self.world.judge.timed_out(hook)
        self.close(hook, self.setup.default_result)

    def _proceed(self):
        self._enter(f"{self._wait}:Proceed")
        if self.is_leaving:
            self._then(self.setup.dying_seconds, lambda: self.world.end("it was terminated"))
        else:
            self._then(1, lambda: self._enter(self.target))

    def _enter(self, state):
        self.state = state
        self.since = self.kernel.now
        self.open = {}
        self.is_deregistering = False
        self._entry = object()
        self.world.note("group", state)

    def _then(self, seconds, action):
        """Do the action later, unless the state has changed by then."""
        entry = self._entry

        def act_if_unchanged():
            if self._entry is entry:
                action()

        self.kernel.later(seconds, act_if_unchanged)
