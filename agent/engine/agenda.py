"""What each phase runs, and for how long: the config's steps, and those that the agent adds.

The module of a step kind is imported only by a run that has such a step, to keep every other boot quick.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from agent.config.plan import Plan, Step, named
from agent.config.problems import Position
from agent.config.scope import Evaluation
from agent.config.settings import HealthCheck, Settings
from agent.promise.phases import LAUNCH, LAUNCH_HOOK, ON_BOOT, ON_SERVICE, ON_TERMINATE
from agent.state.run import CLOUD_INIT, UNITS, Run, is_config_unplanned
from agent.steps.health import HealthGate, inherited, unused
from agent.steps.run import secret_argument_error

_NOT_IN_CONFIG = Position("", 0)


class Agenda(NamedTuple):
    """The steps of one run, in order."""

    main: list[Step]
    on_service: list[Step]  # These are put off while the instance is bound for a warm pool.

    def names(self) -> list[str]:
        return [step.name for step in self.main + self.on_service]


def agenda_of(run: Run, plan: Plan) -> Agenda:
    agenda = Agenda(main=[], on_service=[])
    for section in run.phase.sections:
        if section == ON_SERVICE:
            agenda.on_service.extend(plan.sections[section])
        else:
            agenda.main.extend(plan.sections[section])

    if _has_health_gate(run, plan):
        gate = _health_gate(plan.settings["health"])
        agenda.on_service.extend(named([gate], agenda.names()))

    # This is done on leaving a warm pool too: an instance whose disks could not be rebuilt must not enter service.
    if run.record.phase in (ON_BOOT, ON_SERVICE):
        agenda.main[:0] = named(_instance_store_steps(plan), agenda.names())

    if begins_with_cloud_init(run):
        agenda.main.insert(0, cloud_init_step(run))

    agenda.on_service.extend(named(_host_checks(run), agenda.names()))
    return agenda


def begins_with_cloud_init(run: Run) -> bool:
    """Whether the run first awaits cloud-init. Userdata may run at every boot, so leaving a warm pool does too."""
    if not run.request.after_cloud_init:
        return False
    if run.record.phase == LAUNCH:
        return True
    return run.record.phase == ON_SERVICE and _may_have_step(run, CLOUD_INIT)


def cloud_init_step(run: Run) -> Step:
    from agent.steps.cloud_init import NAME, AwaitCloudInit  # A step kind: see the top of this file.

    return Step(AwaitCloudInit, {"cloud_init": run.request.after_cloud_init}, _NOT_IN_CONFIG, name=NAME)


def default_seconds(run: Run) -> float:
    """The run's deadline, leaving aside what the config says."""
    return _deadline_flag(run) or float(getattr(Settings(), run.phase.deadline))


def allowed_seconds(run: Run, plan: Plan, evaluation: Evaluation) -> float:
    """The run's deadline. The flag outranks the config."""
    key = run.phase.deadline
    if key not in plan.settings or _deadline_flag(run):
        return default_seconds(run)
    values, _ = evaluation.values(Settings, {key: plan.settings[key]})
    return float(values[key])


def note_later_phases(run: Run, plan: Plan) -> None:
    """Store which later phases have anything to run, as the watcher never loads the config."""
    run.watch(
        on_boot=bool(plan.sections[ON_BOOT] or _instance_store_steps(plan)),
        on_service=bool(plan.sections[ON_SERVICE]),
        on_terminate=bool(plan.sections[ON_TERMINATE]),
    )


def health_of(run: Run, plan: Plan, env: dict[str, str], evaluation: Evaluation) -> dict[str, Any] | None:
    """The health check with its values and its environment settled, so that it is the same wherever it is made."""
    if "health" not in plan.settings:
        return None
    check, secret_keys = evaluation.build(HealthCheck, plan.settings["health"])
    is_secret = "check" in secret_keys
    settings = {**vars(check), "env": {}, "is_secret": is_secret, "in_unit": run.machine.has_units()}
    settings["deadline"] = allowed_seconds(run, plan, evaluation)
    if not isinstance(check.check, dict):
        return settings

    command = check.check["run"]
    if is_secret and isinstance(command, tuple):
        raise secret_argument_error()

    # These settings are stored, so they hold no secret that the check has no use for.
    own_env = check.env or {}
    secrets = [name for name in env if evaluation.is_secret_variable(name) and name not in own_env]
    left_out = unused(secrets, command)
    shared_env = {name: value for name, value in env.items() if name not in left_out}
    settings["env"] = {**inherited(command), **shared_env, **own_env}
    settings["left_out"] = left_out
    return settings


def _deadline_flag(run: Run) -> float | None:
    """`--deadline` does not apply to a drain, which has a key of its own."""
    return run.request.deadline if run.phase.deadline == "deadline" else None


def _has_health_gate(run: Run, plan: Plan) -> bool:
    if "health" not in plan.settings or run.phase.hook != LAUNCH_HOOK:
        return False
    # With CodeDeploy the application comes after the launch, so its check cannot pass yet.
    return not run.request.listening.codedeploy


def _health_gate(health: dict[str, Any]) -> Step:
    options = {"wait": health["check"]}
    for key in ("env", "as"):
        if key in health:
            options[key] = health[key]
    return Step(HealthGate, options, Position("health"), name="health check")


def _host_checks(run: Run) -> list[Step]:
    """The check of the host's units, and one step for each `--ready`."""
    if run.phase.hook != LAUNCH_HOOK:
        return []
    checks = []
    if _checks_units(run):
        from agent.steps.units import CheckUnits  # A step kind: see the top of this file.

        checks.append(Step(CheckUnits, {"units": "of the host"}, _NOT_IN_CONFIG))
    for target in run.request.ready:
        from agent.steps.ready import Ready  # A step kind: see the top of this file.

        checks.append(Step(Ready, {"ready": target}, _NOT_IN_CONFIG))
    return checks


def _checks_units(run: Run) -> bool:
    is_powering_off = run.record.powers_off and run.machine.is_stopping()
    if is_powering_off or not run.request.after_cloud_init:
        return False
    return run.machine.has_units() and _may_have_step(run, UNITS)


def _may_have_step(run: Run, kind: str) -> bool:
    """A run that is planned already goes on with the steps that it has, also if an earlier release planned it."""
    stored = run.store.known_steps(run.record)
    if not stored or is_config_unplanned(stored):
        return True
    return any(step.kind == kind for step in stored)


def _instance_store_steps(plan: Plan) -> list[Step]:
    """The step that rebuilds the instance store after a boot, if the config can have used that store."""
    mounts = [step for section in plan.sections.values() for step in section if step.kind == "mount"]
    if not mounts:
        return []

    # A step kind: see the top of this file.
    from agent.steps.mount import RebuildInstanceStore, may_use_instance_store

    for step in mounts:
        if may_use_instance_store(step.options):
            return [Step(RebuildInstanceStore, {"mount": "instance-store"}, step.position)]
    return []
