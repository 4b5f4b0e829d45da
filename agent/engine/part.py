"""`run --again --from` and `--only`: the steps that are left out stand as the last run left them."""

from __future__ import annotations

from collections.abc import Sequence

from agent.config.plan import Step
from agent.engine.values import Values
from agent.errors import AgentError, suggestion
from agent.promise.record import SKIPPED, StepState
from agent.state.request import Part


def leave_out(part: Part, steps: Sequence[Step], states: Sequence[StepState], values: Values) -> list[StepState]:
    names = [state.name for state in states]
    for name in filter(lambda name: name not in names, [part.start] if part.start else part.only):
        hint = suggestion(name, names) or "`bootstrap-agent status --json` lists the steps"
        raise AgentError("bad_usage", f'there is no step "{name}"', hint)
    wanted = set(names[names.index(part.start) :] if part.start else part.only)
    marked = []
    for step, state in zip(steps, states):
        if state.name not in wanted:
            # A service that a failure kept from its restart is still owed one.
            state = state._replace(state=SKIPPED, detail="left out", changed=state.name in part.changed)
            if (capture := str(step.options.get("capture", ""))) in part.captures:
                value, is_secret = part.captures[capture]
                values.capture({capture: value}, is_secret)
        marked.append(state)
    return marked
