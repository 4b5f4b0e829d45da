"""Many instances that launch at once, each with the shipped core, against one limit that they share."""

import heapq
import random
from collections import Counter, deque
from types import SimpleNamespace
from typing import NamedTuple

import greenlet

from agent.aws.connection import Aws
from agent.config.batching import Batch
from agent.deadline import Deadline
from agent.errors import AgentError, Throttled
from agent.promise import bounds
from agent.state.request import Listening

from .cloud import LATENCY
from .group import LAUNCH
from .kernel import Kernel, Timer
from .search import quiet_log
from .setup import Step, plain_setup
from .userdata import Call, Userdata
from .world import EPOCH, World

WINDOW = 60  # All are launched within this many seconds.
OS_BOOT = 30  # This long passes from a launch to its userdata, while the hook's timer is running.
STEPS = 10
PARAMETERS = 10


class Bucket:
    """Holds one second's calls. A call that is refused takes nothing from it."""

    def __init__(self, rate):
        self._rate = rate
        self._size = max(1, rate)
        self._tokens = self._size
        self._at = 0.0
        self.calls = Counter()

    def admits(self, now):
        earned = (now - self._at) * self._rate
        self._tokens = min(self._size, self._tokens + earned)
        self._at = now
        if self._tokens < 1:
            self.calls["refused"] += 1
            return False
        self._tokens -= 1
        self.calls["admitted"] += 1
        return True


class Outcome(NamedTuple):
    """Times are from the first userdata's start."""

    last: float  # By then, the last instance that was not lost had what it wanted.
    least: float  # It would have been this, if each had made one call and had waited in line for it.
    lost: int
    calls: Counter


def launch(count, rate, hook_timeout, *, names_hook=False):
    """Each instance is a life of its own. One runs until it calls Auto Scaling, and then the earliest call goes on."""
    chance = random.Random(0)
    bucket = Bucket(rate)
    scheduler = greenlet.getcurrent()
    starts = sorted(chance.uniform(0, WINDOW) for _ in range(count))
    waiting = []
    answered = []

    def is_throttled(number, now):
        heapq.heappush(waiting, (starts[number] + now, number, greenlet.getcurrent()))
        return scheduler.switch()

    def live(number):
        setup = plain_setup(random.Random(number), steps=[Step("work", STEPS)], hook_timeout=hook_timeout)
        life = _Launch(random.Random(number), setup, lambda now: is_throttled(number, now), names_hook)
        life.play()
        if life.answered_at:
            answered.append(starts[number] + life.answered_at - OS_BOOT)

    with quiet_log() as log:
        log.world = SimpleNamespace(timeline=deque(maxlen=0), kernel=Kernel())
        for number in range(count):
            greenlet.greenlet(live).switch(number)
        while waiting:
            now, _, caller = heapq.heappop(waiting)
            caller.switch(not bucket.admits(now))
    least = _in_line([at + STEPS for at in starts], rate)
    return Outcome(max(answered, default=0), least, count - len(answered), bucket.calls)


def read_parameters(count, rate):
    """Each instance's first step needs ten parameters."""
    random.seed(0)  # This fixes the retry layer's jitter.
    kernel = Kernel()
    bucket = Bucket(rate)
    done = []
    clock = Timer(kernel)
    starts = sorted(random.uniform(0, WINDOW) for _ in range(count))

    def step():
        batch = Batch()
        deadline = Deadline(bounds.DEFAULT_DEADLINE, clock=clock)
        batch.names = dict.fromkeys(f"/app/{number}" for number in range(PARAMETERS))
        try:
            for name in batch.names:
                batch.read(_ParameterStore(clock, bucket), name, deadline)
        except AgentError:
            return
        done.append(kernel.now)

    with quiet_log() as log:
        log.world = SimpleNamespace(timeline=deque(maxlen=0), kernel=kernel)
        for at in starts:
            kernel.spawn("run", clock).start_thread(step, at)
        kernel.run(lambda: False)
    return Outcome(max(done, default=0), _in_line(starts, rate), count - len(done), bucket.calls)


def _in_line(arrivals, rate):
    served = float("-inf")
    for at in arrivals:
        served = max(served + 1 / rate, at - 1)  # The bucket can have saved up a second.
    return max(served, arrivals[-1])


class _Launch(World):
    def __init__(self, chance, setup, is_throttled, names_hook):
        hooks = (LAUNCH,) if names_hook else ()
        setup.userdata = Userdata(calls=(Call(flags=Listening(hooks=hooks)),))
        super().__init__(chance, setup, [])
        self.timeline = deque(maxlen=0)
        self.pending_time = EPOCH
        self.answered_at = None
        self._is_throttled = is_throttled
        self.judge.timed_out = lambda hook: self.end("it is lost")

    def throttles(self, service):
        return service == "autoscaling" and self._is_throttled(self.kernel.now)

    def _story(self):
        self.group.launch()
        self.clock.sleep(OS_BOOT - 1)
        self.host.boot()
        self.clock.sleep(1)
        while not self.group.state.endswith(("Proceed", "InService")):
            self.clock.sleep(20)
        self.answered_at = self.group.closed_at
        self.clock.sleep(10)  # This leaves time for any call that follows the answer.
        self.end("it is in service")


class _ParameterStore(Aws):
    def __init__(self, clock, bucket):
        self._clock = clock
        self._bucket = bucket
        self.on_instance = True

    def await_role(self, deadline):
        pass

    def call(self, service, operation, deadline, Names=(), Name="", **request):
        self._clock.kernel.waits = 0  # The limit on waits is meant for one life.
        self._clock.sleep(LATENCY)
        if not self._bucket.admits(self._clock.now()):
            raise Throttled("aws_error", "Rate exceeded")
        return {"Parameter": {"Value": ""}, "Parameters": [{"Name": name, "Value": ""} for name in Names]}
