"""Plays a launch, and then what may befall an instance."""

from __future__ import annotations

import signal
import subprocess
import time
from collections.abc import Sequence
from typing import Callable

from agent.deadline import Deadline
from agent.errors import AgentError
from agent.promise import bounds, life
from agent.promise.life import Watch
from agent.promise.phases import HEALTH, LAUNCH
from agent.promise.record import PENDING, RUNNING
from agent.state.request import Request
from agent.state.store import Store, all_records
from agent.state.view import exit_code
from agent.tools.rehearsal.launch import Launch
from agent.tools.rehearsal.narrator import Narrator
from agent.tools.rehearsal.sandbox import Sandbox
from agent.tools.rehearsal.settings import Rehearsal
from agent.tools.rehearsal.world import World

LIVES = {
    "warm-pool": "Wait in a warm pool, stopped, then enter service",
    "warm-pool-running": "The same, in a pool of running instances",
    "warm-pool-hibernated": "The same, in a pool of hibernated instances",
    "return-to-pool": "A scale-in puts the instance in the warm pool, and later it serves again",
    "reboot": "The instance reboots while in service",
    "scale-in": "The group terminates the instance",
    "spot": "A Spot notice comes, and then the termination",
    "unhealthy": "The health check starts to fail, and the group replaces the instance",
}
POOLS = {"warm-pool": "Stopped", "warm-pool-running": "Running", "warm-pool-hibernated": "Hibernated"}
_ENDINGS = ("scale-in", "spot", "unhealthy")
_AFTERMATH_SECONDS = 15


def check_order(lives: Sequence[str]) -> None:
    for earlier, later in zip(lives, lives[1:]):
        if earlier in _ENDINGS:
            raise AgentError("bad_usage", f"--life {later} cannot follow {earlier}", f"put {earlier} last")
        if later in POOLS:
            raise AgentError("bad_usage", f"--life {later} must come first", "to go back, use return-to-pool")


class Director:
    def __init__(self, world: World, sandbox: Sandbox, narrator: Narrator, deadline: Deadline) -> None:
        """Cancelling the deadline ends the play."""
        self._world, self._sandbox, self._narrator, self._deadline = world, sandbox, narrator, deadline
        self._group, self._layout = world.group, sandbox.layout
        self._resume: subprocess.Popen[bytes] | None = None
        self._spot = ""

    def play(self, launch: Launch, lives: Sequence[str]) -> int:
        """Returns the launch's exit code; or 1 if that succeeded and a later phase failed."""
        if "return-to-pool" in lives:
            self._group.reuse, self._group.pool_state = True, self._group.pool_state or "Stopped"
        code = self._launch(launch)
        if lives and self._group.state.endswith("Terminating:Wait"):  # an abandoned launch is drained too
            self._wait_for_rest()
        for name in lives:
            if code or self._group.state != self._group.target:
                self._note(f"{name} is not played, as the instance is {self._group.state}")
            elif name in POOLS:
                self._wait_in_pool()
            else:
                getattr(self, f"_{name.replace('-', '_')}_life")()
            code = code or int(any(phase != HEALTH for phase in self._narrator.failed_phases))
        self._narrator.catch_up()
        return code

    def _launch(self, launch: Launch) -> int:
        if launch.cloud_init:
            launch.cloud_init.begin(self._layout)
        codes = [self._call_run(arguments, launch.stdin) for arguments in launch.calls]
        code = codes[-1]
        if launch.cloud_init:
            self._note("cloud-init ends")
            launch.cloud_init.finish(self._layout)
        record = Store(self._layout, LAUNCH).peek()
        if record and (record.handed_over or code < 0):  # it was detached, or killed: others finish it
            self._wait_for_rest(moves=False)
            code = exit_code(Store(self._layout, LAUNCH).peek() or record)
        # When no listener was found, the guard looks again after `run` has returned.
        self._wait(lambda: not self._launch_owes(), _AFTERMATH_SECONDS)
        if self._launch_owes():
            self._note("the guard would go on trying; the rehearsal does not wait for it")
        self._world.fit()
        return code if code >= 0 else 1

    def _call_run(self, arguments: Sequence[str], stdin: bytes) -> int:
        run = self._sandbox.start("run", *arguments, stdin=stdin)
        self._wait(lambda: run.poll() is not None)
        return run.returncode

    def _launch_owes(self) -> bool:
        record = Store(self._layout, LAUNCH).peek()
        return bool(record and record.owes)

    def _wait_in_pool(self) -> None:
        state = str(self._group.pool_state)
        if state == "Stopped":
            self._power_off("stopped")
        elif state == "Hibernated":
            self._sandbox.freeze()
            self._note("hibernated")
        self._group.leave_warm_pool()
        if state == "Stopped":
            self._boot()
        elif state == "Hibernated":
            self._note("woken")
            self._sandbox.thaw()
        self._wait_for_rest()

    def _return_to_pool_life(self) -> None:
        self._world.stack.status = "CREATE_COMPLETE"
        self._group.scale_in(to_warm_pool=True)
        self._wait_for_rest()
        if self._group.state == self._group.target:
            self._wait_in_pool()

    def _reboot_life(self) -> None:
        self._power_off("shut down for a reboot")
        self._boot()
        self._wait_for_rest()

    def _scale_in_life(self) -> None:
        self._group.scale_in()
        self._wait_for_rest()

    def _spot_life(self) -> None:
        self._spot = self._world.aws.instance.spot_notice()
        self._wait_for_rest()
        self._scale_in_life()

    def _unhealthy_life(self) -> None:
        if not self._watch().health:
            self._note("the application fails, and nothing notices: the config has no `health`")
            return
        # After a reboot, and with CodeDeploy, failures count only once the check has passed.
        if self._resume or self._world.listening().codedeploy:
            self._wait(lambda: Store(self._layout, LAUNCH).recall("health") is not None, 20)
        self._note("the health check is made to fail")
        Rehearsal.of(self._layout)._replace(failing_health=True).save(self._layout)
        self._nudge()
        failures = (self._watch().health or {})["failures"]
        self._wait(lambda: HEALTH in all_records(self._layout), 20 + failures)
        self._wait_for_rest()
        if self._group.health:
            self._scale_in_life()
        else:
            self._note("the instance was not marked unhealthy")

    def _power_off(self, words: str) -> None:
        self._sandbox.power_off()
        self._note(words)
        self._narrator.watcher_listens = False

    def _boot(self) -> None:
        self._note("booted")
        self._resume = self._sandbox.start("resume")

    def _wait_for_rest(self, *, moves: bool = True) -> None:
        """Until every phase that is due has a verdict, and its listeners have had as long as `run` gives them."""
        if moves:
            self._nudge()
        while True:
            self._wait(lambda: not self._is_working(moves))
            self._wait(lambda: self._is_working(moves) or not self._is_telling(), bounds.PATIENCE)
            if not self._is_working(moves):
                return

    def _nudge(self) -> None:
        """The watcher would look within five seconds anyway."""
        self._wait(lambda: self._narrator.watcher_listens or not self._has_watcher(), 5)
        if self._narrator.watcher_listens and (watcher := self._sandbox.machine.watcher().lock.holder()):
            self._sandbox.machine.signal(watcher, signal.SIGHUP)

    def _is_working(self, moves: bool) -> bool:
        has_watcher, records = self._has_watcher(), all_records(self._layout)
        if owners := [record.owner for record in records.values() if record.state == RUNNING]:
            return any(map(self._sandbox.machine.is_alive, owners)) or self._sandbox.is_running()
        # A watcher that has lost IMDS makes no move, however long we wait.
        if not (moves and has_watcher and LAUNCH in records) or self._narrator.watcher_is_blind:
            return False
        notice = life.Notice(self._sandbox.machine.boot_id(), time.time())
        if self._watch().needed:
            notice = notice._replace(target=self._group.target, spot=self._spot if self._watch().on_terminate else "")
        return bool(life.next_move(records, self._watch(), notice))

    def _is_telling(self) -> bool:
        return any(
            any(signal.state == PENDING for signal in record.signals)
            or (not record.owes and self._sandbox.machine.is_alive(record.owner))
            for record in all_records(self._layout).values()
        )

    def _has_watcher(self) -> bool:
        return bool((self._resume and self._resume.poll() is None) or self._sandbox.machine.watcher().lock.holder())

    def _watch(self) -> Watch:
        return (Store(self._layout, LAUNCH).request() or Request()).watch

    def _note(self, text: str) -> None:
        self._world.aws.timeline.note("instance", text)
        self._narrator.catch_up()

    def _wait(self, done: Callable[[], bool], seconds: float | None = None) -> None:
        patience = Deadline(seconds) if seconds else Deadline()
        while True:
            self._sandbox.reap()
            finished = done() or patience.stopped()
            self._narrator.catch_up()
            self._deadline.check()
            if finished:
                return
            time.sleep(0.1)
