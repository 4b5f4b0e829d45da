"""The markers that a deployment's gate reads."""

from __future__ import annotations

import contextlib
from pathlib import Path

from agent.deadline import Deadline
from agent.errors import AgentError, explain
from agent.promise import bounds
from agent.promise.delivery import Answer
from agent.promise.record import DELIVERED, PENDING
from agent.signals.listener import Listener
from agent.state.run import Run

UNIT = "codedeploy-agent.service"
GATE = "only the appspec's `bootstrap-agent status --wait` gate keeps a deployment off this host"


def remove_markers(run: Run) -> None:
    """One that an earlier run or another instance left must not be believed while this run works."""
    for marker in _markers(run) if CodeDeploy.target in run.phase.on_failure else ():
        with contextlib.suppress(OSError):
            run.machine.write_marker(marker, None)


def _markers(run: Run) -> list[Path]:
    declared = run.request.listening.marker
    return [run.machine.layout.exit_code, *([Path(declared)] if declared else [])]


class CodeDeploy(Listener):
    target = "codedeploy"

    def send(self, deadline: Deadline) -> Answer:
        code, problems = 0 if self.succeeded else 1, []
        for marker in _markers(self.run):
            try:
                self.machine.write_marker(marker, code)
            except (OSError, AgentError) as error:
                problems.append(explain(error, "marker").message)
        if problems:
            return Answer(PENDING, f"cannot write the marker {problems[0]}", bounds.DELIVERY, refused=True)
        notes = [f"the marker holds {code}"]
        if self.listening.codedeploy:
            notes += [self.start_agent(), "" if self.succeeded else GATE]
        return Answer(DELIVERED, "; ".join(filter(None, notes)))

    def start_agent(self) -> str:
        # Queued, not awaited: the unit may be ordered after cloud-final. A running agent is left alone.
        problem = self.machine.start_unit(UNIT, seconds=8)
        return f"its agent could not be started ({problem})" if problem else "its agent was started"
