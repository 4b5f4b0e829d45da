"""`run --again --from` and `--only`: the steps that are left out stand as the last run left them."""

from __future__ import annotations

from collections.abc import Sequence

from agent.config.plan import Step
from agent.engine.values import Values
from agent.errors import AgentError, suggestion
from agent.promise.record import SKIPPED, StepState
from agent.state.request import Earlier, Part


def leave_out(
    part: Part, earlier: Earlier, steps: Sequence[Step], states: Sequence[StepState], values: Values
) -> list[StepState]:
    """Return the states with the unwanted steps skipped, and bring back what those steps captured last time."""
    wanted = _wanted_names(part, steps, states)
    new_states = []
    for step, state in zip(steps, states):
        if state.name in wanted:
            new_states.append(state)
        else:
            new_states.append(state._replace(state=SKIPPED, detail="left out"))
            _restore_captures(step, earlier, values)
    return new_states


def _wanted_names(part: Part, steps: Sequence[Step], states: Sequence[StepState]) -> set[str]:
    names = [state.name for state in states]

    def indexes_of(name: str) -> list[int]:
        """The name of a step with `each` stands for all its items."""
        indexes = [index for index, step in enumerate(steps) if name in (names[index], step.family)]
        if not indexes:
            hint = suggestion(name, names) or "`bootstrap-agent status --json` lists the steps"
            raise AgentError("bad_usage", f'there is no step "{name}"', hint)
        return indexes

    if part.start:
        first = indexes_of(part.start)[0]
        return set(names[first:])

    wanted = set()
    for name in part.only:
        for index in indexes_of(name):
            wanted.add(names[index])
    return wanted


def _restore_captures(step: Step, earlier: Earlier, values: Values) -> None:
    for name in step.captures():
        if name in earlier.captures:
            value, is_secret = earlier.captures[name]
            values.capture({name: value}, secret=is_secret)
