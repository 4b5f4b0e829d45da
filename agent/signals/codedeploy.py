"""The markers that a deployment's gate reads."""

from __future__ import annotations

from pathlib import Path

from agent.deadline import Deadline
from agent.errors import AgentError, explain
from agent.host import files, systemd
from agent.signals.listener import DELIVERY_SECONDS, Answer, Listener
from agent.state.record import DELIVERED, PENDING

UNIT = "codedeploy-agent.service"
GATE = "only the appspec's `bootstrap-agent status --wait` gate keeps a deployment off this host"


class CodeDeploy(Listener):
    target = "codedeploy"

    def send(self, deadline: Deadline) -> Answer:
        code = 0 if self.succeeded else 1
        declared = [Path(self.listening.marker)] if self.listening.marker and self.layout.rehearsal != "show" else []
        problems = []
        for marker in [self.layout.exit_code, *declared]:
            try:
                files.write(marker, b"%d\n" % code, None, 0o644)
            except (OSError, AgentError) as error:
                problems.append(explain(error, "marker").message)
        if problems:
            return Answer(PENDING, f"cannot write the marker {problems[0]}", DELIVERY_SECONDS, refused=True)
        notes = [f"the marker holds {code}"]
        if self.listening.codedeploy:
            notes += [self._start_agent(), "" if self.succeeded else GATE]
        return Answer(DELIVERED, "; ".join(filter(None, notes)))

    def _start_agent(self) -> str:
        if self.layout.rehearsal:
            return "its agent would be started"
        # Queued, not awaited: the unit may be ordered after cloud-final. A running agent is left alone.
        started = systemd.systemctl("start", "--no-block", UNIT, seconds=8)
        if started.status != 0:
            return f"its agent could not be started ({' '.join(started.stderr.split())})"
        return "its agent was started"
