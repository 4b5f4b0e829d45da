"""Plays a launch, and then each `--life`: an event in an instance's later life, such as a reboot or a scale-in."""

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
from agent.promise.phases import HEALTH, LAUNCH, REGISTER
from agent.promise.record import FAILED, PENDING, RUNNING
from agent.state.health import recall_count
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
    "spot-stop": "A Spot notice comes, the instance is stopped, and later it serves again",
    "unhealthy": "The health check starts to fail, and the group replaces the instance",
}
POOLS = {"warm-pool": "Stopped", "warm-pool-running": "Running", "warm-pool-hibernated": "Hibernated"}
_ENDINGS = ("scale-in", "spot", "unhealthy")
_POLL_SECONDS = 0.1
# The rehearsal waits at most this long for each of these things, and then goes on without.
_LATE_SIGNAL_SECONDS = 15
_HEALTH_CHECK_SECONDS = 20
_WATCHER_START_SECONDS = 5


def check_order(lives: Sequence[str]) -> None:
    for earlier, later in zip(lives, lives[1:]):
        if earlier in _ENDINGS:
            raise AgentError("bad_usage", f"--life {later} cannot follow {earlier}", f"put {earlier} last")
        if later in POOLS:
            raise AgentError("bad_usage", f"--life {later} must come first", "to go back, use return-to-pool")


class Director:
    def __init__(self, world: World, sandbox: Sandbox, narrator: Narrator, deadline: Deadline) -> None:
        """Cancelling the deadline ends the play."""
        self._world = world
        self._sandbox = sandbox
        self._narrator = narrator
        self._deadline = deadline
        self._group = world.group
        self._layout = sandbox.layout
        self._resume: subprocess.Popen[bytes] | None = None
        self._spot_time = ""

    def play(self, launch: Launch, lives: Sequence[str]) -> int:
        """Return the launch's exit code, or 1 if the launch succeeded and a later phase failed."""
        if "return-to-pool" in lives:
            self._group.reuse = True
            self._group.pool_state = self._group.pool_state or "Stopped"

        if "spot" in lives or "spot-stop" in lives:
            self._world.aws.instance.metadata["instance-life-cycle"] = "spot"

        code = self._launch(launch)
        if lives and self._group.state.endswith("Terminating:Wait"):
            # An abandoned launch is drained too.
            self._let_agent_react()

        for name in lives:
            if code == 0 and self._has_reached_target():
                self._play_life(name)
            else:
                self._note(f"{name} is not played, as the instance is {self._group.state}")
            # A failed health phase is the very point of --life unhealthy.
            has_failed_phase = any(phase != HEALTH for phase in self._narrator.failed_phases)
            if code == 0 and has_failed_phase:
                code = 1
        self._narrator.catch_up()
        return code

    def _launch(self, launch: Launch) -> int:
        if launch.cloud_init:
            launch.cloud_init.begin(self._layout)
        code = 0
        for arguments in launch.calls:
            code = self._call_run(arguments, launch.stdin)
        if launch.cloud_init:
            self._note("cloud-init ends")
            launch.cloud_init.finish(self._layout)

        record = self._launch_store().peek()
        was_killed = code < 0
        if record and (record.handed_over or was_killed):
            # Another of the agent's processes finishes the launch.
            self._wait_until_idle(counts_due_phases=False)
            code = exit_code(self._launch_store().peek() or record)

        # When no listener was found, the guard searches again after `run` has returned.
        self._wait(lambda: not self._launch_owes(), _LATE_SIGNAL_SECONDS)
        if self._launch_owes():
            self._note("the guard would go on trying; the rehearsal does not wait for it")
        self._world.take_declared_names()

        register = Store(self._layout, REGISTER)
        if register.peek():
            self._wait_until_idle(counts_due_phases=False)
            ended = register.peek()
            if ended and ended.state == FAILED:
                return 1
        return code if code >= 0 else 1

    def _call_run(self, arguments: Sequence[str], stdin: bytes) -> int:
        run = self._sandbox.start("run", *arguments, stdin=stdin)
        self._wait(lambda: run.poll() is not None)
        return run.returncode

    def _launch_owes(self) -> bool:
        record = self._launch_store().peek()
        return bool(record and record.owes)

    def _play_life(self, name: str) -> None:
        if name in POOLS:
            self._pass_through_pool()
            return
        players = {
            "return-to-pool": self._return_to_pool,
            "reboot": self._reboot,
            "scale-in": self._scale_in,
            "spot": self._interrupt_spot,
            "spot-stop": self._stop_spot,
            "unhealthy": self._become_unhealthy,
        }
        players[name]()

    def _pass_through_pool(self) -> None:
        if self._group.pool_state == "Stopped":
            self._power_off("stopped")
            self._group.leave_warm_pool()
            self._boot()
        elif self._group.pool_state == "Hibernated":
            self._sandbox.freeze()
            self._note("hibernated")
            self._group.leave_warm_pool()
            self._note("woken")
            self._sandbox.thaw()
        else:
            self._group.leave_warm_pool()
        self._let_agent_react()

    def _return_to_pool(self) -> None:
        self._world.stack.status = "CREATE_COMPLETE"
        self._group.scale_in(to_warm_pool=True)
        self._let_agent_react()
        if self._has_reached_target():
            self._pass_through_pool()

    def _reboot(self) -> None:
        self._power_off("shut down for a reboot")
        self._boot()
        self._let_agent_react()

    def _scale_in(self) -> None:
        self._group.scale_in()
        self._let_agent_react()

    def _interrupt_spot(self) -> None:
        self._spot_time = self._world.aws.instance.spot_notice()
        self._let_agent_react()
        self._scale_in()

    def _stop_spot(self) -> None:
        instance = self._world.aws.instance
        self._spot_time = instance.spot_notice(action="stop")
        self._let_agent_react()
        self._power_off("stopped")

        del instance.metadata["spot/instance-action"]
        self._spot_time = ""
        self._boot()
        self._let_agent_react()

    def _become_unhealthy(self) -> None:
        health = self._watch().health
        if not health:
            self._note("the application fails, and nothing notices: the config has no `health`")
            return

        # After a reboot, and with CodeDeploy, failures count only once the check has passed.
        if self._resume or self._world.listening().codedeploy:
            self._wait(self._has_check_passed, _HEALTH_CHECK_SECONDS)

        self._note("the health check is made to fail")
        rehearsal = Rehearsal.of(self._layout)._replace(failing_health=True)
        rehearsal.save(self._layout)
        self._wake_watcher()
        # Each failure that the config tolerates takes less than a second more.
        self._wait(lambda: HEALTH in all_records(self._layout), _HEALTH_CHECK_SECONDS + health["failures"])
        self._let_agent_react()

        if self._group.health:
            self._scale_in()
        else:
            self._note("the instance was not marked unhealthy")

    def _has_check_passed(self) -> bool:
        count = recall_count(self._launch_store())
        return count is not None and count.failures is not None

    def _power_off(self, note: str) -> None:
        self._sandbox.power_off()
        self._note(note)
        self._narrator.watcher_listens = False

    def _boot(self) -> None:
        self._note("booted")
        self._resume = self._sandbox.start("resume")

    def _let_agent_react(self) -> None:
        self._wake_watcher()
        self._wait_until_idle(counts_due_phases=True)

    def _wake_watcher(self) -> None:
        """This only saves time: the watcher would poll within five seconds anyway."""
        self._wait(lambda: self._narrator.watcher_listens or not self._has_watcher(), _WATCHER_START_SECONDS)
        if not self._narrator.watcher_listens:
            return
        watcher = self._sandbox.machine.watcher().lock.holder()
        if watcher:
            self._sandbox.machine.signal(watcher, signal.SIGHUP)

    def _wait_until_idle(self, *, counts_due_phases: bool) -> None:
        """Wait until every phase has a verdict, and its listeners have had as long as `run` gives them."""

        def is_working() -> bool:
            return self._is_working(counts_due_phases)

        while True:
            self._wait(lambda: not is_working())
            self._wait(lambda: is_working() or not self._is_signalling(), bounds.PATIENCE)
            if not is_working():
                return

    def _is_working(self, counts_due_phases: bool) -> bool:
        """Return whether a phase is running, or else, if that counts, whether the watcher is about to start one."""
        has_watcher = self._has_watcher()
        records = all_records(self._layout)
        owners = [record.owner for record in records.values() if record.state == RUNNING]
        if owners:
            has_live_owner = any(self._sandbox.machine.is_alive(owner) for owner in owners)
            return has_live_owner or self._sandbox.is_running()

        if not counts_due_phases or not has_watcher or LAUNCH not in records:
            return False
        if self._narrator.watcher_is_blind:
            # A watcher that has lost IMDS starts nothing, however long we wait.
            return False
        watch = self._watch()
        return bool(life.next_move(records, watch, self._notice_for(watch)))

    def _notice_for(self, watch: Watch) -> life.Notice:
        """Return what the watcher would learn if it polled now."""
        notice = life.Notice(self._sandbox.machine.boot_id(), time.time())
        if not watch.needed:
            return notice
        spot_time = self._spot_time if watch.heeds_spot else ""
        return notice._replace(target=self._group.target, spot=spot_time)

    def _is_signalling(self) -> bool:
        for record in all_records(self._layout).values():
            if any(sent.state == PENDING for sent in record.signals):
                return True
            is_finishing = not record.owes and self._sandbox.machine.is_alive(record.owner)
            if is_finishing:
                return True
        return False

    def _has_watcher(self) -> bool:
        # After a boot, `resume` is the process that becomes the watcher.
        if self._resume and self._resume.poll() is None:
            return True
        return bool(self._sandbox.machine.watcher().lock.holder())

    def _has_reached_target(self) -> bool:
        return self._group.state == self._group.target

    def _launch_store(self) -> Store:
        return Store(self._layout, LAUNCH)

    def _watch(self) -> Watch:
        request = self._launch_store().request() or Request()
        return request.watch

    def _note(self, text: str) -> None:
        self._world.aws.timeline.note("instance", text)
        self._narrator.catch_up()

    def _wait(self, is_done: Callable[[], bool], seconds: float | None = None) -> None:
        """Narrate until the condition holds, or the seconds have passed."""
        limit = Deadline(seconds) if seconds else Deadline()
        while True:
            self._sandbox.reap()
            # This is asked first, so that all that led to it is narrated before we return.
            is_over = is_done() or limit.stopped()
            self._narrator.catch_up()
            self._deadline.check()
            if is_over:
                return
            time.sleep(_POLL_SECONDS)
