"""Plays one phase of an instance's life with real processes, and strikes at chosen points in it.

A point is a durable write or an AWS call. The process waits there while the blow is struck, so a trial can be repeated.
"""

import contextlib
import dataclasses
import queue
import signal
import socket
import threading
import time
import uuid
from typing import Callable, NamedTuple, Optional

from agent.tools.simulator import Fault, Hook, SimulatedAws
from harness.host import Host
from harness.invariants import check_invariants

PHASES = ("launch", "on_service", "on_terminate")
ENDINGS = {"good": "true", "failing": "exit 3", "dying": "kill -9 $PPID"}  # The last step ends with one of these.
ROLES = ("runner", "guard", "watcher")
PATIENCE_SECONDS = 150


@dataclasses.dataclass(frozen=True)
class Blow:
    how: str  # This is kill, term, freeze, power cut or aws.
    victim: str = "runner"
    at: int = 0  # This many points are let pass first, since the last blow.
    restart: bool = False  # This starts `resume` beside whatever survives, as the boot unit may.
    seconds: float = 0  # A freeze lasts this long.
    fault: Optional[Fault] = None

    def __str__(self):
        if self.fault:
            return f"{self.fault.kind} {self.fault.service} {self.fault.times} times"
        if self.how == "power cut":
            return self.how
        if self.restart:
            return f"{self.how} the {self.victim}, resume"
        return f"{self.how} the {self.victim}"


@dataclasses.dataclass(frozen=True)
class Trial:
    phase: str
    ending: str
    blows: tuple
    kinds: tuple = ("write", "call")  # Only points of these kinds count.
    whose: tuple = ROLES  # Only the writes of these processes count.
    health: bool = False  # This adds a health check that always passes.


class Point(NamedTuple):
    kind: str
    pid: int  # This is 0 for a call, as AWS cannot tell who made it.
    what: str
    release: Callable[[], None]


class Strike(NamedTuple):
    """A blow that was struck, and how things stood just after it."""

    blow: Blow
    ran: list
    state: str


def play(directory, trial):
    """Returns whether every blow was struck. The invariants are checked either way."""
    with SimulatedAws() as aws, Host(directory, aws.environment()) as host:
        life = Life(host, aws, trial)
        try:
            life.play()
            check_invariants(life)
        except AssertionError:
            print(trial, *life.timeline(), host.read_log(), sep="\n")
            raise
        return len(life.strikes) == len(trial.blows)


def play_until_struck(directory, trial):
    """The phase may end before its blows are due. It is then played again, with the blows sooner."""
    attempt = 0
    while True:
        was_struck = play(directory / str(attempt), trial)
        if was_struck:
            return

        assert any(blow.at for blow in trial.blows), "the phase reached no point at all"
        sooner = tuple(dataclasses.replace(blow, at=blow.at // 2) for blow in trial.blows)
        trial = dataclasses.replace(trial, blows=sooner)
        attempt += 1


class Life:
    def __init__(self, host, aws, trial):
        self.host = host
        self.aws = aws
        self.trial = trial
        self.strikes = []
        self.first_call = 0  # The calls before this one belong to the launch that led up to the phase.
        self._points = queue.Queue()
        self._passed = 0
        self._resumes_left = 0
        self._thaws = []
        self._notes = []

        hooks = [Hook("bootstrap-launch")]
        if trial.phase == "on_terminate":
            hooks.append(Hook("bootstrap-drain", "terminate"))
        warm_pool = "Running" if trial.phase == "on_service" else None
        aws.add_stack()
        aws.add_group(hooks=hooks, warm_pool=warm_pool)

    def config(self):
        steps = [
            {"name": "first", "run": "echo first >> $WORK/ran"},
            {"name": "beside", "needs": [], "file": "WORK/beside", "content": "x"},
            {"name": "last", "run": f"echo last >> $WORK/ran; {ENDINGS[self.trial.ending]}"},
        ]
        key = "steps" if self.trial.phase == "launch" else self.trial.phase
        config = {key: steps}
        if self.trial.health:
            config["health"] = {"check": "/", "every": 0.2, "failures": 1}
        return config

    def view(self, status):
        if self.trial.phase == "launch":
            return status
        absent = {"state": "never_ran", "signals": []}
        return status["phases"].get(self.trial.phase, absent)

    def timeline(self):
        calls = [(c.time, f"{c.action}: {c.status} {c.fault or ''}") for c in self.aws.calls if c.service != "imds"]
        events = [(event.time, f"{event.listener}: {event.text}") for event in self.aws.events]
        lines = sorted([*calls, *events, *self._notes])
        return [f"{when - lines[0][0]:7.2f} {text}" for when, text in lines]

    def play(self):
        address = str(uuid.uuid4())
        self.host.env["TEST_CRASH_POINTS"] = address
        if self.trial.phase != "launch":
            launch = self.host.run(self.config())
            assert launch.code == 0, launch.output
            self.first_call = len(self.aws.calls)
        with self._holding_points(address):
            self._begin()
            give_up = time.monotonic() + PATIENCE_SECONDS
            while True:
                had_point = self._take_point()
                if not had_point and self._is_over():
                    return
                assert time.monotonic() < give_up, "a listener was never answered"

    def _begin(self):
        if self.trial.phase == "launch":
            self.host.start(self.config())
            return
        if self.trial.phase == "on_service":
            self.aws.group.leave_warm_pool()
        else:
            self.aws.group.scale_in()
        self.host.nudge_watcher()

    @contextlib.contextmanager
    def _holding_points(self, address):
        def accept_writes():
            with contextlib.suppress(OSError):
                while True:
                    channel, _ = listener.accept()
                    pid, _, what = channel.recv(4096).decode().partition(" ")
                    self._points.put(Point("write", int(pid or 0), what, channel.close))

        def on_call(call, moment):
            # A read changes nothing at AWS, so one moment is enough for it. Most of IMDS is read in one burst.
            is_read = call.service == "imds" or call.action.startswith("Describe")
            if is_read and moment == "after":
                return
            if call.service == "imds" and "identity/document" not in call.action:
                return

            released = threading.Event()
            self._points.put(Point("call", 0, f"{moment} {call.action}", released.set))
            released.wait(30)

        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind("\0" + address)
            listener.listen()
            accepting = threading.Thread(target=accept_writes, daemon=True)
            accepting.start()
            self.aws.on_call = on_call
            try:
                yield
            finally:
                self.aws.on_call = None
                listener.shutdown(socket.SHUT_RDWR)
                accepting.join(5)
                while not self._points.empty():
                    self._points.get().release()

    def _take_point(self):
        """Let the next point pass, or strike at it. Return whether there was one."""
        self._thaw()
        try:
            point = self._points.get(timeout=0.1)
        except queue.Empty:
            return False
        if len(self.strikes) < len(self.trial.blows) and self._counts(point):
            blow = self.trial.blows[len(self.strikes)]
            if self._passed < blow.at:
                self._passed += 1
            else:
                self._strike(blow, point)
        point.release()
        return True

    def _counts(self, point):
        if point.kind not in self.trial.kinds:
            return False
        if point.kind == "write":
            return any(point.pid in self._pids(role) for role in self.trial.whose)
        if "runner" in self.trial.whose:
            return True
        # The guard makes calls only once the runner is gone.
        return "last" in self.host.lines("ran") and not self._pids("runner")

    def _pids(self, role):
        """The runners and guards of this phase alone: the launch's may linger into the next."""
        phase = self.trial.phase
        if role == "watcher":
            return self.host.processes("resume")
        if role == "guard":
            return self.host.processes("_guard", phase)

        runners = self.host.processes("_run", phase)
        if phase == "launch":
            runners += self.host.processes("run")
        return runners

    def _strike(self, blow, point):
        pids = self._pids(blow.victim)
        if not pids and blow.how in ("kill", "term", "freeze"):
            return  # The victim has not started, or has not been replaced. The blow waits for the next point.
        self._passed = 0
        self._notes.append((time.time(), f"*** {blow}, {point.what}"))
        if blow.how == "aws":
            self.aws.inject(dataclasses.replace(blow.fault))
        elif blow.how == "freeze":
            self.host.signal(pids, signal.SIGSTOP)
            self._thaws.append((time.monotonic() + blow.seconds, pids))
        elif blow.how == "power cut":
            self.host.cut_power()
            self._thaws.clear()
            self.host.spawn("resume")
        else:
            self._end(blow, pids)
        self.strikes.append(Strike(blow, self.host.lines("ran"), self.view(self.host.published())["state"]))

    def _end(self, blow, pids):
        partner = self._pids("guard" if blow.victim == "runner" else "runner")
        self.host.signal(pids, signal.SIGKILL if blow.how == "kill" else signal.SIGTERM)
        if blow.restart or blow.victim == "watcher":
            self.host.spawn("resume")
        elif not partner or len(self.trial.blows) > 1:
            # Where one of the pair outlives the only blow, it must see the run through with no help.
            self._resumes_left += 1

    def _thaw(self):
        for due, pids in list(self._thaws):
            if time.monotonic() >= due:
                self._thaws.remove((due, pids))
                self.host.signal(pids, signal.SIGCONT)

    def _is_over(self):
        view = self.view(self.host.published())
        is_told = view["signals"] and all(entry["state"] != "pending" for entry in view["signals"])
        is_heard = self.aws.stack.signals and not self.aws.group.waiting
        if is_told and is_heard and not self._thaws:
            return True
        if self.host.processes():
            return False
        if self._resumes_left:
            self._resumes_left -= 1
            self.host.spawn("resume")
            return False
        return self.host.status()["state"] == "never_ran" and not self.host.processes()
