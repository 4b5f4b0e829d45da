"""`run --again --from` and `--only`: the steps that are left out stand as the last run left them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from agent.config.plan import Step
from agent.engine.values import Values
from agent.errors import AgentError, suggestion
from agent.promise.record import SKIPPED, StepState
from agent.state.request import Earlier, Part


def leave_out(
    part: Part, earlier: Earlier, steps: Sequence[Step], states: Sequence[StepState], values: Values
) -> list[StepState]:
    names = [state.name for state in states]
    known = [{state.name, step.family} for step, state in zip(steps, states)]
    for name in filter(lambda name: not any(name in both for both in known), [part.start] if part.start else part.only):
        hint = suggestion(name, names) or "`bootstrap-agent status --json` lists the steps"
        raise AgentError("bad_usage", f'there is no step "{name}"', hint)
    chosen = [bool(both & {part.start, *part.only}) for both in known]
    wanted = set(names[chosen.index(True) :] if part.start else itertools.compress(names, chosen))
    marked = []
    for step, state in zip(steps, states):
        if state.name not in wanted:
            state = state._replace(state=SKIPPED, detail="left out")
            for capture in filter(earlier.captures.__contains__, step.captures()):
                value, is_secret = earlier.captures[capture]
                values.capture({capture: value}, is_secret)
        marked.append(state)
    return marked
