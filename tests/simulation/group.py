"""The instance's life in an Auto Scaling group, as AWS's user guide gives it, and IMDS's late view of that."""

import math

LAUNCH, TERMINATION, OTHER = "bootstrap-launch", "bootstrap-drain", "deploy"


class Group:
    def __init__(self, world):
        self.world, self.kernel, self.setup = world, world.kernel, world.setup
        self.state, self.target, self.since = "", "", 0.0
        self.shown, self.shown_since = "", 0.0  # IMDS's target
        self.open = {}  # each open hook, with the time at which it times out
        self.opened_at, self.closed_at, self._wait = 0.0, 0.0, ""
        self.openings = 0  # of the launch hook
        self.services = 0  # how often it has headed into service

    def launch(self):
        setup = self.setup
        self._head_for(f"Warmed:{setup.pool}" if setup.starts_in_pool else "InService", setup.target_lag)
        pending = "Warmed:Pending" if setup.starts_in_pool else "Pending"
        if setup.replaces_root:
            self._enter("ReplacingRootVolume:Proceed")
            self._then(4, lambda: self._enter("RootVolumeReplaced") or self._then(4, lambda: self._begin(pending)))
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
        elif not self.open:
            self._proceed()

    def _head_for(self, target, lag=None):
        self.target = target
        self.services += target == "InService"

        def show():
            if self.target == target:
                self.shown, self.shown_since = target, self.kernel.now
                self.world.note("IMDS shows", target)

        self.kernel.later(self.world.random.choice((0, 0, 3)) if lag is None else lag, show)

    def _begin(self, state, hook=LAUNCH):
        self._enter(state)
        self._then(self.world.random.choice((0.1, 0.1, 4, 12)), lambda: self._open(hook))

    def _open(self, hook):
        self._wait, setup = self.state, self.setup
        hooks = [name for name in setup.hooks if name == hook or (name, hook) == (OTHER, LAUNCH)]
        if not hooks:
            return self._proceed()
        self._enter(f"{self.state}:Wait")
        self.open, self.opened_at = dict.fromkeys(hooks, math.inf), self.kernel.now
        if OTHER in hooks:
            self._then(setup.other_hook_seconds, lambda: self.close(OTHER, "CONTINUE"))
        if hook in hooks:
            self.openings += hook == LAUNCH
            self.heartbeat(hook)
            self._time_out(hook)
        return None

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
        self.state, self.since, self.open = state, self.kernel.now, {}
        self._entry = object()
        self.world.note("group", state)

    def _then(self, seconds, action):
        """Unless the state has changed by then."""
        entry = self._entry
        self.kernel.later(seconds, lambda: self._entry is entry and action())
