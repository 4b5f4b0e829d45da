"""Writes the markers that a deployment's gate reads, and starts CodeDeploy's agent."""

from __future__ import annotations

from agent.deadline import Deadline
from agent.errors import AgentError, explain
from agent.promise import bounds
from agent.promise.delivery import Answer
from agent.promise.record import DELIVERED, PENDING
from agent.signals.listener import Listener
from agent.state.markers import clear_markers, marker_paths
from agent.state.run import Run

UNIT = "codedeploy-agent.service"
GATE = "only the appspec's `bootstrap-agent status --wait` gate keeps a deployment off this host"
_START_SECONDS = 8


class CodeDeploy(Listener):
    target = "codedeploy"

    def send(self, deadline: Deadline) -> Answer:
        code = 0 if self.succeeded else 1
        problems = self._write_markers(code)
        if problems:
            return Answer(PENDING, f"cannot write the marker {problems[0]}", bounds.DELIVERY, refused=True)

        notes = [f"the marker holds {code}"]
        if self.listening.codedeploy:
            notes.append(self.start_agent())
            if not self.succeeded:
                notes.append(GATE)
        return Answer(DELIVERED, "; ".join(notes))

    def start_agent(self) -> str:
        """Return a note on how it went. An agent that is already running is left alone."""
        # The start is queued and not awaited, as the unit may be ordered after cloud-final.
        problem = self.machine.start_unit(UNIT, seconds=_START_SECONDS)
        if problem:
            return f"its agent could not be started ({problem})"
        return "its agent was started"

    def _write_markers(self, code: int) -> list[str]:
        """Try every marker, and return what went wrong."""
        problems = []
        for marker in marker_paths(self.machine, self.run.request):
            try:
                self.machine.write_marker(marker, code)
            except (OSError, AgentError) as error:
                problems.append(explain(error, "marker").message)
        return problems


def remove_markers(run: Run) -> None:
    """A marker that an earlier run or another instance left must not be believed while this run works."""
    if CodeDeploy.target in run.phase.on_failure:
        clear_markers(run.machine, run.request)
