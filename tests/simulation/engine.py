"""Stands in for the config and the steps. It uses the shipped journal, and the shipped rules for what may run."""

import contextlib
from typing import NamedTuple

from agent.engine.agenda import begins_with_cloud_init
from agent.errors import AgentError
from agent.promise.phases import LAUNCH, LAUNCH_HOOK, ON_SERVICE
from agent.promise.record import FAILED, RUNNING, SKIPPED, SUCCEEDED, StepState
from agent.promise.verdict import ended_well, is_due, may_repeat
from agent.signals.codedeploy import remove_markers
from agent.state.reasons import reason_of
from agent.state.run import CLOUD_INIT
from agent.steps.cloud_init import NAME

from .awaiting import await_cloud_init
from .faults import SERVING

HEALTH_GATE = "health check"


class Step(NamedTuple):
    name: str
    seconds: float
    fails: bool = False
    repeatable: bool = False
    retries: int = 0
    kind: str = "run"


AWAIT_CLOUD_INIT = Step(NAME, 0, repeatable=True, kind=CLOUD_INIT)


class Command(NamedTuple):
    """A step's process. It outlives a runner that dies, until it ends or is killed."""

    runner: object
    run_started_at: float
    ends_at: float


class ModelEngine:
    error = None
    is_planned = False

    def __init__(self, run, limits, before_command, parts):
        self._run = run
        self._limits = limits
        self._before_command = before_command
        self._parts = parts
        self._world = run.machine.world
        self._setup = run.machine.world.setup
        self._steps = []
        self._first = 0
        self.has_failed = True

    def read_config(self):
        run = self._run
        if run.phase.sections:
            run.clock.sleep(0.1)
            if run.record.phase == LAUNCH:
                run.amend(declared=self._setup.listening)
                if self._setup.is_invalid:
                    raise AgentError("config_invalid", "the config is invalid")
            remove_markers(run)

    def await_cloud_init(self):
        run = self._run
        with contextlib.suppress(AgentError):  # An error counts only once cloud-init has ended.
            self.read_config()
        self._limits.allow(self._setup.deadline)
        run.allow_until(self._limits.kill_at(overtime=False))
        if not run.request.refusal:
            self._steps = [AWAIT_CLOUD_INIT]
            self._plan()
            self._do(range(1))
            self._limits.suspend_if_stopping()

    def run_steps(self):
        run = self._run
        setup = self._setup
        if run.request.refusal or not run.phase.sections:
            self.is_planned = not run.request.refusal
            return
        needs_reserve = not run.unstored and not run.phase.best_effort
        if needs_reserve and not run.store.has_reserve():
            raise AgentError("state_unwritable", "the disk filled up before the last boot ended")
        if run.record.phase == LAUNCH:
            run.watch(**{name: bool(setup.steps[name]) for name in ("on_boot", "on_service", "on_terminate")})
        self._steps = [step for name in run.phase.sections if name != ON_SERVICE for step in setup.steps[name]]
        if begins_with_cloud_init(run):
            self._steps.insert(0, AWAIT_CLOUD_INIT)
        self._first = len(self._steps)
        if run.phase.hook == LAUNCH_HOOK:
            self._steps += setup.serving
        self._limits.allow(setup.deadline)
        self._plan()
        self.is_planned = True
        self._world.judge.planned(run)

        is_powering_off = run.record.powers_off and run.machine.is_stopping()
        has_steps_to_run = any(is_due(step) for step in run.steps) and not self.has_failed
        if is_powering_off and has_steps_to_run:
            raise AgentError("powered_off", "the userdata powered the host off before the steps could run")
        self._do(range(self._first))
        if run.record.phase == LAUNCH and setup.health and not self.has_failed:
            run.watch(health=setup.health)

    def run_on_service(self):
        self._do(range(self._first, len(self._steps)))
        return len(self._steps) > self._first

    def skip_on_service(self, why):
        for index in range(self._first, len(self._steps)):
            state = self._run.steps[index]
            if is_due(state):
                self._run.note_step(index, state._replace(state=SKIPPED, detail=why), sync=False)

    def close(self):
        pass

    def wrap_up(self):
        pass

    def _plan(self):
        run = self._run
        run.plan([StepState(step.name, step.kind) for step in self._steps], self._limits.kill_at(overtime=False))
        if run.unstored:
            raise run.unstored
        self.has_failed = any(not (is_due(step) or ended_well(step)) for step in run.steps)

    def _do(self, indexes):
        run = self._run
        for index in indexes:
            if self._limits.deadline.stopped() or run.unstored:
                self.has_failed = True
            if is_due(run.steps[index]) and not self.has_failed:
                self._run_and_record(index)

    def _run_and_record(self, index):
        run = self._run
        step = self._steps[index]
        started = run.elapsed()
        try:
            self._attempt(index)
            result = run.steps[index]._replace(state=SUCCEEDED)
        except AgentError as error:
            self._limits.suspend_if_stopping()
            result = run.steps[index]._replace(state=FAILED, reason=reason_of(error, step.name))
            self.has_failed = True

        run.note_step(index, result._replace(started=started, seconds=run.elapsed() - started), sync=True)
        self._world.judge.step_recorded(run, step)

    def _attempt(self, index):
        run = self._run
        step = self._steps[index]
        deadline = self._limits.deadline
        if step is not AWAIT_CLOUD_INIT:  # That step runs no command.
            self._before_command()
        state = run.steps[index]
        if state.state == RUNNING and not may_repeat(state, step.repeatable, step.retries):
            raise AgentError("interrupted", "a reboot or a power cut ended it")
        if step is not AWAIT_CLOUD_INIT:
            self._limits.suspend_if_stopping()
        deadline.check()
        run.note_step(index, state._replace(state=RUNNING, attempts=state.attempts + 1), sync=not step.repeatable)
        if run.unstored:
            raise run.unstored
        if self._world.faults.active.get("process limit"):
            raise AgentError("step_failed", "Resource temporarily unavailable")
        self._world.judge.step_began(run, step)
        if step in self._setup.steps["on_service"]:
            self._world.faults.moment_came(SERVING)
        if step is AWAIT_CLOUD_INIT:
            await_cloud_init(run, deadline)
        else:
            self._run_command(step)
        self._world.faults.during_step(run)
        if step.name == HEALTH_GATE:
            self._wait_until_healthy(deadline)
        deadline.check()
        if step.fails:
            raise AgentError("step_failed", "exit 1")
        self._world.judge.step_ended_well(run, step)

    def _wait_until_healthy(self, deadline):
        while True:
            is_healthy = self._parts.check_health({}) == ""
            if is_healthy or deadline.stopped():
                return
            deadline.sleep(5)

    def _run_command(self, step):
        run = self._run
        commands = self._world.host.commands
        command = Command(run.machine.process, run.record.started_at, run.clock.now() + step.seconds)
        commands[run.record.phase] = command
        self._limits.deadline.sleep(step.seconds)
        if commands.get(run.record.phase) is command:
            del commands[run.record.phase]
