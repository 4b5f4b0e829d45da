"""The engine under `rehearse`: the real one, with its hooks set so that it stays within the simulation."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from agent.config.loader import Document
from agent.config.plan import Step
from agent.engine.engine import Engine
from agent.engine.execution import Execution
from agent.engine.preparation import Preparation
from agent.tools.rehearsal.execution import RehearsedExecution, ShownExecution
from agent.tools.rehearsal.missing import RehearsedScope, missing_object_forgiven

HEALTH_PAUSE_SECONDS = 0.5


class RehearsedPreparation(Preparation):
    def read_include(self, source: str) -> Document:
        with missing_object_forgiven(source):
            return super().read_include(source)
        return Document(source, "steps: []")

    def own_environment(self, env: Mapping[str, str]) -> dict[str, str]:
        """A config's own endpoint or proxy must not lead the agent away from the simulated AWS."""
        return {}


class RehearsedEngine(Engine):
    """This engine runs the steps, for `--execute`."""

    scope_type = RehearsedScope
    preparation_type = RehearsedPreparation
    execution_type: type[Execution] = RehearsedExecution

    def record_fingerprint(self) -> str:
        """A rehearsal's versions are made up, so it has no fingerprint."""
        return ""

    def health_settings(self) -> dict[str, Any] | None:
        """The check is made more often, so that `--life unhealthy` does not take minutes."""
        health = super().health_settings()
        if not health:
            return health
        return {**health, "every": min(health["every"], HEALTH_PAUSE_SECONDS)}


class ShowingEngine(RehearsedEngine):
    """This engine only shows the steps."""

    execution_type = ShownExecution

    def begin_downloads(self, steps: list[Step]) -> None:
        """Nothing is downloaded for a step that is only shown."""
