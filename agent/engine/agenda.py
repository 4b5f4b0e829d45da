"""What each phase runs."""

from __future__ import annotations

from typing import Any, NamedTuple

from agent.config.plan import Plan, Step, named
from agent.config.problems import Position
from agent.config.scope import Evaluation
from agent.config.settings import HealthCheck, Settings
from agent.state import record as phases
from agent.state.request import Request
from agent.steps.kinds import action_of


class Agenda(NamedTuple):
    steps: list[Step]
    serving_from: int  # the steps from here on wait while the instance is bound for a warm pool
    seconds: float


def agenda(phase: str, plan: Plan, request: Request, evaluation: Evaluation) -> Agenda:
    limit = "drain_deadline" if phase == phases.ON_TERMINATE else "deadline"
    settings = evaluation.build(Settings, {key: plan.settings[key] for key in [limit] if key in plan.settings})[0]
    seconds = (request.deadline if limit == "deadline" else None) or getattr(settings, limit)
    first = list(plan.sections["steps"]) if phase in (phases.LAUNCH, phases.RERUN, *phases.CFN_INIT) else []
    if phase in (phases.ON_BOOT, phases.ON_TERMINATE):
        first = list(plan.sections[phase])
    serving = list(plan.sections["on_service"]) if phase in (phases.LAUNCH, phases.RERUN, phases.ON_SERVICE) else []
    # With CodeDeploy the application comes after the launch, so its check cannot pass yet.
    if "health" in plan.settings and phase in (phases.LAUNCH, phases.ON_SERVICE) and not request.listening.codedeploy:
        serving += named([_health_gate(plan.settings["health"])], [step.name for step in first + serving])
    # On leaving a warm pool too: an instance whose disks could not be rebuilt must not enter service.
    if phase in (phases.ON_BOOT, phases.ON_SERVICE):
        first = [*named(_rebuilding(plan), [step.name for step in first + serving]), *first]
    return Agenda(first + serving, len(first), seconds)


def watch_of(plan: Plan) -> dict[str, bool]:
    """Which later phases have anything to run."""
    present = {phase: bool(plan.sections[phase]) for phase in (phases.ON_BOOT, phases.ON_SERVICE, phases.ON_TERMINATE)}
    return {**present, phases.ON_BOOT: present[phases.ON_BOOT] or bool(_rebuilding(plan))}


def health_of(plan: Plan, env: dict[str, str], evaluation: Evaluation) -> dict[str, Any] | None:
    """The check with its values worked out, so that the watcher needs neither the config nor AWS."""
    if "health" not in plan.settings:
        return None
    check = evaluation.build(HealthCheck, plan.settings["health"])[0]
    return {**vars(check), "env": {**env, **(check.env or {})}}


def _rebuilding(plan: Plan) -> list[Step]:
    """The step that sees to the instance store after a boot, if the config can have used it."""
    if mounts := [step for steps in plan.sections.values() for step in steps if step.kind == "mount"]:
        from agent.steps.mount import RebuildInstanceStore, may_use_instance_store

        for step in mounts:
            if may_use_instance_store(step.options):
                return [Step(RebuildInstanceStore, {"mount": "instance-store"}, step.position)]
    return []


def _health_gate(health: dict[str, Any]) -> Step:
    """It must pass once before the instance serves, so that a mistyped check fails one launch, not the fleet."""
    options = {"wait": health["check"], **{key: health[key] for key in ("env", "as") if key in health}}
    return Step(action_of("wait"), options, Position("health"), name="health check")
