"""The faults. Each strikes in one phase: at its nth write or call, or after some seconds, whichever comes first."""

import signal
from functools import partial
from typing import NamedTuple

from .disk import DAMAGED

RUNNERS = ("run", "_run")
ALL = (*RUNNERS, "_guard", "resume", "_hooks", "_drain_wait")
SIGNALS = {
    "kill the runner": (RUNNERS, signal.SIGKILL),
    "kill the guard": (("_guard",), signal.SIGKILL),
    "kill the watcher": (("resume",), signal.SIGKILL),
    "kill all": (ALL, signal.SIGKILL),
    "TERM the runner": (RUNNERS, signal.SIGTERM),
    "TERM all": (ALL, signal.SIGTERM),
}
FREEZES = {"freeze the runner": RUNNERS, "freeze the guard": ("_guard",), "freeze the watcher": ("resume",)}
EVENTS = ("power cut", "reboot", "locks deleted", "state deleted", "record damaged", "scale-in")
# Each of these is in force for some seconds.
SPELLS = (
    "read-only disk",
    "full disk",
    "no file descriptors",
    "process limit",
    "package away",
    "IMDS is down",
    "outage",
    "the hook is not found",
    "ec2 denies",
    "s3 hangs",
    "s3 denies",
    "handle hangs",
    "autoscaling throttles",
    "autoscaling denies",
    "autoscaling hangs",
    "autoscaling loses replies",
    "cloudformation throttles",
    "cloudformation denies",
    "cloudformation hangs",
    "cloudformation loses replies",
)
# These would do nothing in most lives, so they are drawn only for those behind a load balancer.
BALANCER_SPELLS = ("balancer throttles", "balancer denies", "balancer hangs")
KINDS = (*SIGNALS, *FREEZES, *EVENTS, *SPELLS)
# Faults would seldom hit these short moments by chance. A fault can be aimed at one as at a phase.
SECOND_RUN = "second run"
SERVING = "the first step of on_service"
USERDATA_END = "the userdata does not simply end well"


class Fault(NamedTuple):
    kind: str
    phase: str  # It may also be a moment.
    point: int
    delay: float
    seconds: float


def draw(random, kind, phase):
    point = random.randrange(1, random.choice((12, 30, 50)))
    delay = random.choice((1, 4, 15, 30)) * random.random()
    return Fault(kind, phase, point, delay, random.choice((0.5, 3, 8, 15, 40, 80)))


def draw_for_moment(random, kind, moment):
    fault = draw(random, kind, moment)
    return fault._replace(point=random.randrange(1, 15), delay=random.choice((0.4, 1, 3)) * random.random())


class Faults:
    def __init__(self, world, planned):
        self._world = world
        self._kernel = world.kernel
        self.waiting = list(planned)
        self._points = {}
        self._moments = []
        self._deletes_state = False
        self.active = {}  # This counts the faults of each kind that are in force.
        self.spans = []  # Each fault that has struck is here, as (kind, start, end).
        self.over_at = 0.0

    def phase_began(self, phase):
        if phase in self._points:
            return
        self._points[phase] = 0
        for fault in self.waiting:
            if fault.phase == phase:
                self.expect_until(self._kernel.now + fault.delay)
                self._kernel.later(fault.delay, partial(self._strike, fault))

    def moment_came(self, moment):
        if moment not in self._moments:
            self._moments.append(moment)
            self.phase_began(moment)

    def cause(self, kind, seconds=0):
        """Strike now, with a fault that the story itself brings about."""
        fault = Fault(kind, "", -1, 0, seconds)
        self.waiting.append(fault)
        self._strike(fault)

    def expect_until(self, time):
        self.over_at = max(self.over_at, time)

    def reach(self, phase):
        for counted in (phase, *self._moments):
            self._count_point(counted)

    def _count_point(self, phase):
        if not self.waiting or phase not in self._points:
            return
        self._points[phase] += 1
        due = [fault for fault in self.waiting if fault.phase == phase and fault.point == self._points[phase]]
        for fault in due:
            self._strike(fault)

    def during_step(self, run):
        if self._deletes_state:
            self._deletes_state = False
            self._world.note("the step deletes the run's state")
            self._world.disk.durable.pop(run.record.phase, None)
            self._world.disk.runtime.clear()
            self._world.host.locks.clear()
            self.spans.append(("state deleted", self._kernel.now, self._kernel.now))
            run.machine.point()

    def struck(self, *kinds, since=0.0):
        """Tell whether a fault of these kinds, or of any if none is named, has been in force since then."""
        recent_kinds = [kind for kind, _, end in self.spans if end >= since]
        if not kinds:
            return bool(recent_kinds)
        return any(kind in kinds for kind in recent_kinds)

    def _strike(self, fault):
        if fault not in self.waiting:
            return
        self.waiting.remove(fault)

        kind = fault.kind
        is_spell = kind in SPELLS or kind in BALANCER_SPELLS
        if is_spell or kind in FREEZES:
            seconds = fault.seconds
            self._world.note("FAULT", kind, f"for {seconds:g} s")
        else:
            seconds = 0.0
            self._world.note("FAULT", kind)
        self._kernel.changed = True

        if kind in SIGNALS:
            names, number = SIGNALS[kind]
            for process in self._processes(names):
                self._world.host.signal(process, number)
        elif kind in FREEZES:
            for process in self._processes(FREEZES[kind]):
                process.frozen += 1
                self._kernel.later(seconds, process.thaw)
        elif is_spell:
            self.active[kind] = self.active.get(kind, 0) + 1
            self._kernel.later(seconds, partial(self._end_spell, kind))
        else:
            seconds = self._happen(kind)

        self.spans.append((kind, self._kernel.now, self._kernel.now + seconds))
        self.expect_until(self._kernel.now + seconds)

    def _end_spell(self, kind):
        self.active[kind] -= 1

    def _happen(self, kind):
        """Bring about one of the EVENTS, and return for how many seconds it disturbs the host."""
        world = self._world
        host = world.host
        if kind in ("power cut", "reboot") and host.state == "on":
            return world.restart(in_good_order=kind == "reboot")

        if kind == "locks deleted":
            host.locks.clear()
        elif kind == "state deleted":
            self._deletes_state = True
        elif kind == "record damaged" and "launch" in world.disk.durable:
            world.disk.durable["launch"].record = DAMAGED
        elif kind == "scale-in" and world.setup.has_group and host.state == "on":
            world.group.terminate()
        return 0.0

    def _processes(self, names):
        host = self._world.host
        if host.state == "hibernated":
            return []
        return [process for process in host.processes.values() if process.name in names]
