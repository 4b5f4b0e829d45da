"""What each phase runs, and for how long."""

from __future__ import annotations

from typing import Any

from agent.config.plan import Plan, Step, named
from agent.config.problems import Position
from agent.config.scope import Evaluation
from agent.config.settings import HealthCheck, Settings
from agent.promise.phases import LAUNCH, LAUNCH_HOOK, ON_BOOT, ON_SERVICE, ON_TERMINATE
from agent.state.run import CLOUD_INIT, UNITS, Run, is_config_unplanned
from agent.steps.health import HealthGate, inherited, unused
from agent.steps.run import secret_argument_error


def steps(run: Run, plan: Plan) -> tuple[list[Step], int]:
    """The run's steps, and how many come before those that wait while the instance is bound for a warm pool."""
    first = [step for section in run.phase.sections if section != ON_SERVICE for step in plan.sections[section]]
    serving = list(plan.sections[ON_SERVICE]) if ON_SERVICE in run.phase.sections else []
    # With CodeDeploy the application comes after the launch, so its check cannot pass yet.
    if "health" in plan.settings and run.phase.hook == LAUNCH_HOOK and not run.request.listening.codedeploy:
        serving += named([_health_gate(plan.settings["health"])], [step.name for step in first + serving])
    # On leaving a warm pool too: an instance whose disks could not be rebuilt must not enter service.
    if run.record.phase in (ON_BOOT, ON_SERVICE):
        first = [*named(_rebuilding(plan), [step.name for step in first + serving]), *first]
    if begins_with_cloud_init(run):
        first.insert(0, cloud_init_step(run))
    serving += named(_host_checks(run), [step.name for step in first + serving])
    return first + serving, len(first)


def begins_with_cloud_init(run: Run) -> bool:
    """On the way out of a warm pool too, as userdata may run at every boot."""
    if not run.request.after_cloud_init:
        return False
    return run.record.phase == LAUNCH or (run.record.phase == ON_SERVICE and _may_have(run, CLOUD_INIT))


def _host_checks(run: Run) -> list[Step]:
    """These come last, and so are left for the way into service."""
    if run.phase.hook != LAUNCH_HOOK:
        return []
    checks = []
    is_going_off = run.record.powers_off and run.machine.is_stopping()
    if run.request.after_cloud_init and run.machine.has_units() and not is_going_off and _may_have(run, UNITS):
        from agent.steps.units import CheckUnits

        checks.append(Step(CheckUnits, {"units": "of the host"}, Position("", 0)))
    for target in run.request.ready:
        from agent.steps.ready import Ready

        checks.append(Step(Ready, {"ready": target}, Position("", 0)))
    return checks


def _may_have(run: Run, kind: str) -> bool:
    """A run that is planned already goes on with the steps that it has, also if an earlier release planned it."""
    stored = run.store.known_steps(run.record)
    return not stored or is_config_unplanned(stored) or any(step.kind == kind for step in stored)


def cloud_init_step(run: Run) -> Step:
    from agent.steps.cloud_init import NAME, AwaitCloudInit

    return Step(AwaitCloudInit, {"cloud_init": run.request.after_cloud_init}, Position("", 0), name=NAME)


def default_seconds(run: Run) -> float:
    given = run.request.deadline if run.phase.deadline == "deadline" else None
    return given or float(getattr(Settings(), run.phase.deadline))


def seconds(run: Run, plan: Plan, evaluation: Evaluation) -> float:
    key = run.phase.deadline
    if key not in plan.settings or (key == "deadline" and run.request.deadline):
        return default_seconds(run)
    return float(evaluation.values(Settings, {key: plan.settings[key]})[0][key])


def watch_of(plan: Plan) -> dict[str, bool]:
    """Which later phases have anything to run."""
    present = {phase: bool(plan.sections[phase]) for phase in (ON_BOOT, ON_SERVICE, ON_TERMINATE)}
    return {**present, ON_BOOT: present[ON_BOOT] or bool(_rebuilding(plan))}


def health_of(run: Run, plan: Plan, env: dict[str, str], evaluation: Evaluation) -> dict[str, Any] | None:
    """The check with its values and its environment settled, so that it is the same wherever it is made."""
    if "health" not in plan.settings:
        return None
    check, secret_keys = evaluation.build(HealthCheck, plan.settings["health"])
    is_secret = "check" in secret_keys
    settings = {**vars(check), "env": {}, "is_secret": is_secret, "in_unit": run.machine.has_units()}
    if not isinstance(check.check, dict):
        return settings

    command = check.check["run"]
    if is_secret and isinstance(command, tuple):
        raise secret_argument_error()
    own = check.env or {}
    # These settings are stored, so they hold no secret that the check has no use for.
    secrets = [name for name in env if evaluation.is_secret_variable(name) and name not in own]
    left_out = unused(secrets, command)
    shared = {name: value for name, value in env.items() if name not in left_out}
    return {**settings, "env": {**inherited(command), **shared, **own}, "left_out": left_out}


def _rebuilding(plan: Plan) -> list[Step]:
    """The step that sees to the instance store after a boot, if the config can have used it."""
    if mounts := [step for steps in plan.sections.values() for step in steps if step.kind == "mount"]:
        from agent.steps.mount import RebuildInstanceStore, may_use_instance_store

        for step in mounts:
            if may_use_instance_store(step.options):
                return [Step(RebuildInstanceStore, {"mount": "instance-store"}, step.position)]
    return []


def _health_gate(health: dict[str, Any]) -> Step:
    options = {"wait": health["check"], **{key: health[key] for key in ("env", "as") if key in health}}
    return Step(HealthGate, options, Position("health"), name="health check")
