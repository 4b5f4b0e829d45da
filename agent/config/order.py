"""Checks that steps can be put in order: names are unique, each name that is used exists, and there is no cycle."""

from __future__ import annotations

import graphlib
from collections.abc import Sequence

from agent.config.plan import Step, prerequisites
from agent.config.problems import MOST_SUGGESTIONS, Position, Problem
from agent.errors import suggestion

_LONGEST_CYCLE_SHOWN = 11
_SHOWN_AT_EACH_END = 5


def order_problems(steps: Sequence[Step], earlier_steps: Sequence[Step], *, is_complete: bool) -> list[Problem]:
    """`earlier_steps` have finished before these begin. Unless `is_complete`, an unread include may hold more."""
    problems = []
    positions: dict[str, Position] = {step.name: step.position for step in earlier_steps}
    for step in steps:
        if step.name in positions:
            message = f'the name "{step.name}" is taken, at {positions[step.name]}: choose another'
            problems.append(Problem(step.position, message))
        else:
            positions[step.name] = step.position

    for step in steps:
        for name in step.dependencies():
            if name in positions or not is_complete:
                continue
            advice = ""
            if len(problems) < MOST_SUGGESTIONS:
                advice = suggestion(name, list(positions))
            advice = advice or f"give a step `name: {name}`, or remove it"
            message = f'step "{step.name}" refers to "{name}", but no step here has that name; {advice}'
            problems.append(Problem(step.position, message))

    cycle = _find_cycle(steps)
    if cycle:
        problems.append(_cycle_problem(cycle))
    return problems


def _find_cycle(steps: Sequence[Step]) -> list[Step]:
    """Return steps of which each waits for the next, and the last is the first again. Empty means no cycle."""
    graph = dict(enumerate(prerequisites(steps)))
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return [steps[index] for index in reversed(error.args[1])]
    return []


def _cycle_problem(cycle: list[Step]) -> Problem:
    names = [f'"{step.name}"' for step in cycle]
    if len(names) > _LONGEST_CYCLE_SHOWN:
        names = [*names[:_SHOWN_AT_EACH_END], "...", *names[-_SHOWN_AT_EACH_END:]]

    chain = " waits for ".join(names)
    advice = "take one out of `needs` or `restart_on`, or move a step: one without `needs` waits for all before it"
    return Problem(cycle[0].position, f"the steps form a cycle: {chain}; {advice}")
