"""Looks the health check's values up again, as a secret that it uses may have been rotated since the launch."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from agent.aws.connection import Aws
from agent.config.plan import Plan
from agent.config.scope import Evaluation, Scope
from agent.config.settings import HealthCheck, Settings
from agent.deadline import Deadline
from agent.engine.preparation import env_of, saved_plan, vars_of
from agent.engine.values import restore_captures
from agent.state.health import keep_renewed_values
from agent.state.request import Request
from agent.state.store import Store


def look_up_again(launch_store: Store, request: Request, aws: Aws, deadline: Deadline) -> None:
    """Renew the values in a process that has not read the config. Only what the check uses is looked up."""
    settings = request.watch.health or {}
    plan = saved_plan(launch_store, request)
    scope = Scope(aws, request.vars, deadline)
    scope.declared = vars_of(plan.settings)
    evaluation = Evaluation(scope, deadline)

    used = {name: value for name, value in env_of(plan.settings).items() if name in settings["env"]}
    values, _ = evaluation.values(Settings, {"env": evaluation.expand_variables(used)})

    # As in the launch, the check sees what the steps captured, and the top-level `env` does not.
    restore_captures(scope, launch_store)
    renew(launch_store, settings, plan, values["env"], evaluation)


def renew(
    launch_store: Store, settings: Mapping[str, Any], plan: Plan, env: Mapping[str, str], evaluation: Evaluation
) -> None:
    """Keep today's values beside the launch's, if they differ. `env` is the top-level one, as it is today."""
    check, secret_keys = evaluation.build(HealthCheck, plan.settings["health"])
    variables = {name: env.get(name, value) for name, value in settings["env"].items()}
    if isinstance(check.check, dict):
        variables.update(check.env or {})

    # The launch's values have been through JSON, which has no tuples.
    probe = json.loads(json.dumps(check.check))
    has_changed = probe != settings["check"] or variables != settings["env"]
    values = {"check": probe, "env": variables, "is_secret": "check" in secret_keys}
    keep_renewed_values(launch_store, values if has_changed else None)
