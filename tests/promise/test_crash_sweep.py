"""Kill the agent at every durable write and every AWS call of a small life, then resume it.

At each point, the seed chooses between killing the runner alone and cutting the power. CRASH_SEED picks another.
CRASH_HALF=0 or 1 takes every other point, so that CI's two Pythons can share the sweep.
"""

import itertools
import json
import os
import random
import signal
import sys
import threading

import pytest
from harness import Host, until

from agent.tools.simulator import Hook, SimulatedAws

SEED = os.environ.get("CRASH_SEED", str(sys.version_info.minor))
STEPS = [
    {"name": "a", "run": "echo a >> $WORK/ran"},
    {"name": "b", "needs": [], "file": "WORK/b", "content": "b"},
    {"name": "c", "run": "echo c >> $WORK/ran"},
]
# The config, the runner's command line, and the hook that the phase answers.
PHASES = {
    "launch": ({"steps": STEPS}, "\0run\0", "bootstrap-launch"),
    "on_service": ({"on_service": STEPS[:1]}, "\0_run\0on_service", "bootstrap-launch"),
    "on_terminate": ({"on_terminate": STEPS[:1]}, "\0_run\0on_terminate", "bootstrap-drain"),
}
STRIDES = {"write": 4, "call": 2}
SHARDS = [
    (kind, first)
    for kind, stride in STRIDES.items()
    for first in range(stride)
    if str(first % 2) in os.environ.get("CRASH_HALF", "0 1")
]


class Life:
    """One instance, brought to the start of a phase."""

    def __init__(self, host, aws, phase):
        self.host, self.aws, self.phase = host, aws, phase
        self.config, self.command, self.hook = PHASES[phase]
        self.flag = host.directory / "crashed"
        self.armed = False
        aws.add_stack()
        hooks = [Hook("bootstrap-launch"), *[Hook("bootstrap-drain", "terminate")] * (phase == "on_terminate")]
        aws.add_group(hooks=hooks, warm_pool="Running" if phase == "on_service" else None)

    def crash_at_write(self, number):
        plan = {"process": self.command, "at": number, "flag": str(self.flag)}
        self.host.env["TEST_CRASH_PLAN"] = json.dumps(plan)

    def crash_at_call(self, number):
        points, self.killed = itertools.count(), threading.Event()

        def on_call(call, moment):
            # A read changes nothing at AWS, so one moment is enough for it. Most of IMDS is read in one burst.
            reads = call.service == "imds" or call.action.startswith("Describe")
            counts = "identity/document" in call.action if call.service == "imds" else True
            if self.armed and counts and not (reads and moment == "after") and next(points) == number:
                runner = self.host.processes("run" if self.phase == "launch" else "_run")
                self.flag.write_text(f"{runner[0] if runner else 0} {moment} {call.action}")
                self.killed.wait(30)

        self.aws.on_call = on_call

    def begin(self):
        if self.phase == "launch":
            self.armed = True
            self.host.start(self.config)
            return
        self.host.succeed(self.config)
        self.armed = True
        self.aws.group.leave_warm_pool() if self.phase == "on_service" else self.aws.group.scale_in()
        self.host.nudge_watcher()

    def view(self, status):
        return status if self.phase == "launch" else status["phases"].get(self.phase, {"state": "never_ran"})

    def is_over(self):
        view = self.view(self.host.published())
        return bool(view.get("signals")) and all(signal["state"] != "pending" for signal in view["signals"])

    def crash_point(self):
        return self.flag.exists() and self.flag.read_text()

    def crash(self, power_cut):
        pid = int(self.crash_point().split()[0])
        if power_cut:
            self.host.cut_power()
        elif pid:
            os.kill(pid, signal.SIGKILL)
        getattr(self, "killed", threading.Event()).set()

    def recover(self):
        resume = self.host.spawn("resume")
        until(lambda: self.is_over() or (resume.poll() is not None and self.host.status()["state"] == "never_ran"))

    def check(self, seen_at_crash):
        view, group = self.view(self.host.status()), self.aws.group
        ran = self.host.lines("ran")
        if view["state"] == "never_ran":  # it died before its first record, as if the userdata had not begun
            assert (ran, group.results, self.aws.stack.signals) == ([], [], [])
            return
        succeeded = view["state"] == "succeeded"
        assert seen_at_crash in ("never_ran", "running", view["state"])
        assert len(ran) == len(set(ran)), "a step ran twice"
        if succeeded:
            assert len(ran) == sum(step["kind"] == "run" for step in view["steps"]) > 0
        result = "CONTINUE" if succeeded or self.phase == "on_terminate" else "ABANDON"
        earlier = [] if self.phase == "launch" else [("bootstrap-launch", "CONTINUE")]
        assert group.results == [*earlier, (self.hook, result)]
        status = "SUCCESS" if succeeded or self.phase == "on_terminate" else "FAILURE"
        assert self.aws.stack.signals == [status]
        assert {call.params["Status"] for call in self.aws.calls if call.action == "SignalResource"} == {status}
        assert self.host.marker() == ("0\n" if succeeded or self.phase != "launch" else "1\n")
        assert group.health == []


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("kind", "shard"), SHARDS)
@pytest.mark.parametrize("phase", PHASES)
def test_one_verdict_is_delivered_wherever_the_crash(tmp_path, phase, kind, shard):
    for crashes, number in enumerate(itertools.count(shard, STRIDES[kind])):
        with SimulatedAws() as aws, Host(tmp_path / str(number), aws.environment()) as host:
            life = Life(host, aws, phase)
            getattr(life, f"crash_at_{kind}")(number)
            life.begin()
            until(lambda life=life: life.crash_point() or life.is_over())
            if not life.crash_point():
                life.armed = False
                assert crashes > 0, "the sweep reached no point at all"
                return
            power_cut = random.Random(f"{SEED} {phase} {kind} {number}").random() < 0.5
            print(number, life.crash_point(), "power cut" if power_cut else "kill")
            seen = life.view(host.published())["state"]
            life.crash(power_cut)
            life.recover()
            life.check(seen)
